// Opens and closes the server's panel. It lies beside the chat on a wide screen, and in its place on a narrow one.

import { byId } from "../dom.js";
import { load, save } from "../session.js";

const wideScreen = matchMedia("(min-width: 60rem)"); // as in page.css

function setOpen(isOpen) {
  document.body.classList.toggle("with-server", isOpen);
  byId("toggle-server").setAttribute("aria-expanded", isOpen);
}

const openByDefault = () => setOpen(wideScreen.matches && load("panel", true));

export function startPanel() {
  openByDefault();
  wideScreen.addEventListener("change", openByDefault);
  byId("new-chat").addEventListener("click", openByDefault);
  byId("toggle-server").addEventListener("click", () => {
    const isOpen = !document.body.classList.contains("with-server");
    setOpen(isOpen);
    if (wideScreen.matches) save("panel", isOpen);
  });
}
