// Keeps the end of the transcript in view, unless the reader has scrolled away from it.

import { byId } from "./dom.js";

const NEAR = 8; // pixels

const transcript = byId("transcript");
let isFollowing = true;
let [top, height] = [0, 0];

export function scrollToEnd() {
  isFollowing = true;
  transcript.scrollTop = transcript.scrollHeight;
  [top, height] = [transcript.scrollTop, transcript.scrollHeight];
}

/** Only the reader's move upwards ends the following, and not one that comes of text that shrank. */
function noteScroll() {
  const { scrollTop, scrollHeight, clientHeight } = transcript;
  if (scrollTop + clientHeight >= scrollHeight - NEAR) isFollowing = true;
  else if (scrollTop < top && scrollHeight >= height) isFollowing = false;
  [top, height] = [scrollTop, scrollHeight];
}

const observer = new ResizeObserver(() => isFollowing && byId("turns").hasChildNodes() && scrollToEnd());
observer.observe(byId("turns"));
observer.observe(transcript);
transcript.addEventListener("scroll", noteScroll);
// Who opens the reasoning or chooses a step wants to look at that, and not at the end.
transcript.addEventListener("click", ({ target }) => {
  if (target.closest("summary, .coloured .reply [data-step]")) isFollowing = false;
});
