export const MAX_FILE_COUNT = 2000;

// Return the dropped files, traversing directories until MAX_FILE_COUNT is exceeded.
export async function listDroppedFiles(dataTransfer) {
  // Read all items synchronously: the browser invalidates them at the first await.
  const items = [...dataTransfer.items].filter((item) => item.kind === "file");
  const files = [];
  for (const [entry, file] of items.map((item) => [item.webkitGetAsEntry(), item.getAsFile()])) {
    if (entry?.isDirectory) await collectFiles(entry, files);
    else files.push(file);
  }
  return files;
}

async function collectFiles(directory, files) {
  const reader = directory.createReader();
  const readBatch = () => new Promise((resolve, reject) => reader.readEntries(resolve, reject));
  const entries = [];
  for (let batch = await readBatch(); batch.length; batch = await readBatch()) entries.push(...batch);
  entries.sort((a, b) => a.name.localeCompare(b.name, undefined, { numeric: true }));
  for (const entry of entries.filter(({ name }) => !/^\.|^__MACOSX$|^Thumbs\.db$/.test(name))) {
    if (files.length > MAX_FILE_COUNT) return;
    if (entry.isDirectory) await collectFiles(entry, files);
    else files.push(await new Promise((resolve, reject) => entry.file(resolve, reject)));
  }
}

// Return a copy of `file` and its content hash. fetch would report an unreadable upload as a network error, and the
// copy also survives a file move.
export async function readIntoMemory(file, maxMegabytes) {
  if (file.size > maxMegabytes * 1e6) throw new Error(`it is larger than the limit of ${maxMegabytes} MB`);
  const content = await file.arrayBuffer().catch(() => {
    throw new Error("it cannot be read. If it was moved or changed, add it again");
  });
  return { content: new File([content], file.name), contentHash: computeHash(new Uint8Array(content)) };
}

// Return the length and two multiplicative hashes. `crypto.subtle` is unavailable over HTTP from another machine.
function computeHash(bytes) {
  let first = 1;
  let second = 1;
  for (let index = 0; index < bytes.length; index++) {
    first = Math.imul(first ^ bytes[index], 0x01000193);
    second = Math.imul((second ^ (second >>> 15)) + bytes[index], 0x2c1b3c6d);
  }
  return `${bytes.length}:${first}:${second}`;
}
