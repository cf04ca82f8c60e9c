// Which lines of a file are new, and which are gone.

const MAX_TABLE_CELLS = 4_000_000;

const split = (text) => (text ? text.replace(/\n$/, "").split("\n") : []);

/** Both texts as one list of `[sign, line]`, by their longest common subsequence. */
export function compared(before, after) {
  const [a, b] = [split(before), split(after)];
  const width = b.length + 1;
  // Beyond the limit the table stays empty, and more lines may be marked than have changed.
  const fits = (a.length + 1) * width <= MAX_TABLE_CELLS;
  const table = new Uint16Array(fits ? (a.length + 1) * width : 0);
  const common = (i, j) => table[i * width + j] ?? 0;
  for (let i = a.length - 1; fits && i >= 0; i--) {
    for (let j = b.length - 1; j >= 0; j--) {
      const skipping = Math.max(common(i + 1, j), common(i, j + 1));
      table[i * width + j] = a[i] === b[j] ? common(i + 1, j + 1) + 1 : skipping;
    }
  }
  const lines = [];
  for (let i = 0, j = 0; i < a.length || j < b.length; ) {
    if (a[i] === b[j]) {
      lines.push([" ", a[i++]]);
      j++;
    } else if (i < a.length && common(i + 1, j) >= common(i, j + 1)) lines.push(["−", a[i++]]);
    else lines.push(["+", b[j++]]);
  }
  return lines;
}
