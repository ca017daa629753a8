// Keeps pictures in IndexedDB, since sessionStorage holds only a few megabytes.

const STORE = "pictures";
// IndexedDB outlasts the tab, so the pictures of a closed tab are deleted by their age.
const MAX_AGE_MS = 7 * 24 * 3600 * 1000;

let database = null;

function openDatabase() {
  return new Promise((resolve, reject) => {
    const request = indexedDB.open("tokenbus", 1);
    request.onupgradeneeded = () => {
      request.result.createObjectStore(STORE, { keyPath: "id" }).createIndex("savedTime", "savedTime");
    };
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

/** Gives the result of `use(store)` once its transaction is complete, or null if the browser refuses. */
async function transact(use) {
  try {
    database ??= openDatabase();
    const transaction = (await database).transaction(STORE, "readwrite");
    const result = use(transaction.objectStore(STORE));
    return await new Promise((resolve) => {
      transaction.oncomplete = () => resolve(result);
      transaction.onabort = () => resolve(null);
    });
  } catch {
    return null;
  }
}

/** Returns whether the picture was stored. */
export async function storePicture(picture) {
  return (await transact((store) => store.put({ ...picture, savedTime: Date.now() }))) !== null;
}

/** Gives those of the pictures that are still there. */
export async function loadPictures(ids) {
  if (!ids.length) return [];
  const requests = await transact((store) => ids.map((id) => store.get(id)));
  return (requests ?? []).map((request) => request.result).filter(Boolean);
}

export function deletePictures(pictures) {
  return transact((store) => pictures.map(({ id }) => store.delete(id)));
}

export function deleteOldPictures() {
  return transact((store) => {
    const request = store.index("savedTime").getAllKeys(IDBKeyRange.upperBound(Date.now() - MAX_AGE_MS));
    request.onsuccess = () => request.result.forEach((id) => store.delete(id));
  });
}
