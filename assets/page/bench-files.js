// The files that are dropped on a view of the bench. They go to a tray on the server, under the paths that they had.
const { make, call, count } = mull;
const UPLOADS_AT_ONCE = 4;

const picked = (input) => [...input.files].map((file) => [file.webkitRelativePath || file.name, file]);

// Gives the paths that the files got, and why each file that failed did so.
async function upload(tray, files, report) {
  const [waiting, problems] = [files.filter(([path]) => !/(^|\/)\./.test(path)), []];
  const [total, paths] = [waiting.length, new Set()];
  async function work() {
    for (let next; (next = waiting.shift()); ) {
      report(`Adding ${count(total - waiting.length)} of ${count(total)}…`);
      await call(`bench/trays/${tray}/files?path=${encodeURIComponent(next[0])}`, next[1]).then((path) => paths.add(path), (error) => problems.push(`${next[0]}: ${error.message}`));
    }
  }
  await Promise.all(Array.from({ length: UPLOADS_AT_ONCE }, work));
  return { paths, problems };
}
