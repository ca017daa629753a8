// Keeps the end of the transcript in view as it grows, unless the user has scrolled back.

import { byId } from "../dom.js";

const AT_END_PIXELS = 8;

const scroller = byId("scroller");
let isFollowing = true;
let lastTop = 0;

const isAtEnd = () => scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight <= AT_END_PIXELS;

export function followLatest() {
  isFollowing = true;
  onResize();
}

function onResize() {
  if (isFollowing) scroller.scrollTop = scroller.scrollHeight;
  lastTop = scroller.scrollTop;
  byId("to-latest").hidden = isAtEnd();
}

scroller.addEventListener("scroll", () => {
  if (isAtEnd()) isFollowing = true;
  else if (scroller.scrollTop < lastTop) isFollowing = false;
  lastTop = scroller.scrollTop;
  byId("to-latest").hidden = isFollowing;
});

// A fold that is opened should be read from its start.
scroller.addEventListener("click", ({ target }) => {
  if (target.matches("details:not([open]) > summary")) isFollowing = false;
});

byId("to-latest").addEventListener("click", () => {
  followLatest();
  scroller.focus();
});

const observer = new ResizeObserver(onResize);
observer.observe(scroller);
observer.observe(byId("transcript"));
