// The files of a drop or a paste, with those inside any folder.

/** @typedef {[path: string, file: File]} Dropped */

/**
 * Hidden files and folders are left out.
 * @param {FileSystemEntry} entry
 * @returns {AsyncGenerator<Dropped>}
 */
async function* filesOf(entry) {
  if (entry.name.startsWith(".")) return;
  if (entry.isFile) {
    const file = /** @type {FileSystemFileEntry} */ (entry);
    yield [entry.fullPath.slice(1), await new Promise((resolve, reject) => file.file(resolve, reject))];
    return;
  }
  const reader = /** @type {FileSystemDirectoryEntry} */ (entry).createReader();
  for (;;) {
    /** @type {FileSystemEntry[]} */
    const some = await new Promise((resolve, reject) => reader.readEntries(resolve, reject));
    if (!some.length) return;
    for (const inner of some) yield* filesOf(inner);
  }
}

/**
 * A drop's items can be read only while its event lasts, so this must be called at once.
 * @param {DataTransfer} transfer
 * @param {number} most A folder is read no further once there are more files than this.
 */
export async function dropped(transfer, most = Number.POSITIVE_INFINITY) {
  const items = [...transfer.items].map((item) => ({ entry: item.webkitGetAsEntry(), file: item.getAsFile() }));
  /** @type {Dropped[]} */
  const files = [];
  for (const { entry, file } of items) {
    if (entry?.isDirectory) {
      for await (const found of filesOf(entry)) if (files.push(found) > most) break;
    } else if (file) files.push([file.name, file]);
  }
  return files;
}
