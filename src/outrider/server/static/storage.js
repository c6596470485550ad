// What the page keeps in the browser. Each tab has its own copy, and a new tab starts from the copy last written.

// A later format takes another prefix, so that neither version misreads or overwrites the other's entries.
const PREFIX = "outrider.v1.";
const BOTH = ["sessionStorage", "localStorage"];

/** For the API key, which must not outlast the tab. */
export const TAB_ONLY = ["sessionStorage"];

/** The stored value, or null. A browser that blocks storage throws at the first mention of it. */
export function load(name, stores = BOTH) {
  try {
    const text = stores.map((store) => window[store].getItem(PREFIX + name)).find((each) => each !== null) ?? "null";
    // From here on the tab has its own copy, whatever other tabs write.
    write("sessionStorage", name, text);
    return JSON.parse(text);
  } catch {
    return null;
  }
}

/** Returns whether the value was stored. */
export function save(name, value, stores = BOTH) {
  const text = JSON.stringify(value);
  return stores.map((store) => write(store, name, text)).every(Boolean);
}

function write(store, name, text) {
  try {
    window[store].setItem(PREFIX + name, text);
    return true;
  } catch {
    return false;
  }
}
