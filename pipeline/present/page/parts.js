// The pieces that the script adds to the page. Text from devices goes in only as text.
const [FIRST_ROWS, ROWS_A_TABLE] = [25, 500];
const CAUSES = { device: "the device changed", target: "the target moved", rules: "the rules changed", waiver: "its waiver ended" };

function element(name, className, ...children) {
  const made = Object.assign(document.createElement(name), { className });
  made.append(...children.flat(Infinity));
  return made;
}

function button(words, act) {
  return Object.assign(element("button", "", words), { type: "button", onclick: act });
}

const count = (number) => number.toLocaleString("en");
const counted = (number, one, many = `${one}s`) => `${count(number)} ${number === 1 ? one : many}`;
const spaced = (parts) => parts.flatMap((part) => [part, " "]);

function tally(items, keysOf) {
  const counts = new Map();
  for (const item of items) for (const key of keysOf(item)) if (key) counts.set(key, (counts.get(key) ?? 0) + (item.rows ?? 1));
  return [...counts].sort((a, b) => b[1] - a[1] || a[0].localeCompare(b[0], "en", { numeric: true }));
}

function figure(number, signDisplay = "auto") {
  const isPlain = number === 0 || (Math.abs(number) >= 1e-9 && Math.abs(number) < 1e15);
  return number.toLocaleString("en", { maximumSignificantDigits: 17, signDisplay, notation: isPlain ? "standard" : "scientific" });
}

// Escapes invisible characters as `support/formatting.py` does, except those that Persian and Japanese need.
function spelled(text, strictly = false) {
  return text.replace(/(?! )[\p{C}\p{Z}]/gu, (char, place) => {
    const isInside = place > 0 && place + 1 < text.length;
    const belongs = char === "\u3000" || ("\u200c\u200d".includes(char) && text[place - 1] > "\x7f");
    if (isInside && belongs && !strictly) return char;
    const code = char.codePointAt(0).toString(16);
    const escape = code.length <= 2 ? `x${code.padStart(2, "0")}` : code.length <= 4 ? `u${code.padStart(4, "0")}` : `U${code.padStart(8, "0")}`;
    return `\\${{ "\n": "n", "\r": "r", "\t": "t" }[char] ?? escape}`;
  });
}

// Isolates each part, so that right-to-left text cannot reorder the parts.
const joined = (parts, mark) => element("span", "data", parts.map((part, n) => [n ? mark : "", element("bdi", "", spelled(part))]));
const shown = (text) => joined([text], "");
const shownPath = (path) => joined(path.split("/"), "/");

// Marks the part of a string that the other one lacks.
function contrast(text, other) {
  if (!text.startsWith('"') || !other.startsWith('"') || text === other) return shown(text);
  const [mine, theirs] = [[...text], [...other]];
  const shorter = Math.min(mine.length, theirs.length);
  let [start, end] = [0, 0];
  while (start < shorter && mine[start] === theirs[start]) start++;
  while (start + end < shorter && mine.at(-1 - end) === theirs.at(-1 - end)) end++;
  const cut = (from, to) => mine.slice(from, to).join("");
  const difference = cut(start, mine.length - end);
  const marked = element("mark", "", spelled(difference, !/[^\p{C}\p{Z}]/u.test(difference)));
  return element("bdi", "data", spelled(cut(0, start)), marked, spelled(cut(mine.length - end)));
}

function command(name, ...words) {
  const quoted = words.map((word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`));
  const dashes = name === "show" && words[0].startsWith("-") ? ["--"] : [];
  return element("code", "", ["twindiff", name, page.report, "--run-date", page.date, ...dashes, ...quoted].join(" "));
}

// A browser lays a table out anew whenever it grows, so a long list goes on in further tables.
function table(items, cellsOf) {
  if (!items.length) return "";
  const align = (name) => (["Delta", "Allowed"].includes(name) ? "number" : "");
  const names = Object.keys(cellsOf(items[0]));
  const [tables, lines] = [element("div", ""), []];
  const more = button("", () => {
    const before = lines.length;
    addRows(Math.min(4 * before, before + ROWS_A_TABLE));
    lines[before].querySelector("a").focus();
  });
  function addRows(wanted) {
    for (const item of items.slice(lines.length, wanted)) {
      if (lines.length % ROWS_A_TABLE === 0) {
        const head = element("tr", "", names.map((name) => element("th", align(name), name)));
        tables.append(element("table", "cards", element("thead", "", head), element("tbody", "")));
      }
      const cells = Object.entries(cellsOf(item)).map(([name, content]) => {
        const cell = element("td", align(name), content);
        cell.dataset.name = name;
        return cell;
      });
      lines.push(tables.lastChild.lastChild.appendChild(element("tr", "", cells)));
    }
    more.textContent = `Show more: ${counted(items.length - lines.length, "row")} left`;
    more.className = "more";
    more.hidden = lines.length === items.length;
  }
  addRows(FIRST_ROWS);
  return element("div", "", tables, more);
}

// An apostrophe keeps a spreadsheet from taking text for a formula, or 007 for 7.
function csvCell(value) {
  if (typeof value !== "string") return value ?? "";
  const isFormula = /^\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|^[\t\r]/.test(value) && !/^-\d+(\.\d+)?$/.test(value);
  const wouldChange = /^(0\d+|\d{12,}|\d+(\.\d+)?e[+-]?\d+|\d+\.\d*0)$/i.test(value);
  return `"${isFormula || wouldChange ? "'" : ""}${value.replaceAll('"', '""')}"`;
}

// Writes a number bare, unless it has more than a spreadsheet's 15 digits. A string has quotes, so never looks like one.
const csvValue = (text) => (/^-?\d+(\.\d+)?(e[+-]?\d{1,2})?$/i.test(text) && !/\d{16}/.test(text.replace(".", "")) ? text : csvCell(text));

function download(rows, { labels, labelNames }, name) {
  const columns = ["path", "state", "status", "severity", "wanted", "observed", "delta", "allowed", "unit", "since", "cause", "problem"];
  columns.push(...["source", "reason"].filter((column) => rows.some((row) => row[column])));
  const lines = rows.map((row) => {
    const own = new Map(row.device.labels.map((text) => [labels.get(text).name, labels.get(text).value]));
    return [
      ...[row.device.id, ...labelNames.map((label) => own.get(label))].map(csvCell),
      ...columns.map((column) => (["wanted", "observed"].includes(column) ? csvValue : csvCell)(row[column])),
      ...[row.device.presence, row.device.lastSeen, row.device.deviations].map(csvCell),
    ];
  });
  const text = [["doc_id", ...labelNames, ...columns, "presence", "last_seen", "device_deviations"].map(csvCell), ...lines].map((line) => `${line.join(",")}\r\n`);
  const href = URL.createObjectURL(new Blob(["\ufeff", text.join("")], { type: "text/csv" }));
  Object.assign(element("a", ""), { href, download: `${name}.csv` }).click();
}

// The buttons that copy ids and download rows. They say "only" if the page does not hold all rows.
function handOver(rows, devices, data, name, isPart) {
  // A device with no row, such as a silent one, gets a line of its own.
  const withRows = new Set(rows.map((row) => row.device));
  const lines = [...rows, ...devices.filter((device) => !withRows.has(device)).map((device) => ({ device }))];
  if (!lines.length) return "";
  const ids = [...new Set(lines.map((line) => line.device.id))].sort();
  const [note, only] = [element("output", ""), isPart ? "only " : ""];
  const copy = () => navigator.clipboard.writeText(ids.join("\n")).then(() => "Copied.", () => "The browser refused; download them.");
  return element("p", "actions", spaced([
    button(`Copy ${only}${counted(ids.length, "id")}`, async () => (note.value = await copy())),
    button(`Download ${only}${counted(lines.length, "row")} as CSV`, () => download(lines, data, isPart ? `${name}-part` : name)),
    note,
  ]));
}
