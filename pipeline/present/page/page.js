// Searches the devices and rows that `pack.py` put into the page. Their text goes in only as text.
const [words, state, results, overview, packs] = ["words", "state", "results", "overview", "packs"].map(
  (id) => document.getElementById(id),
);
const OPEN = ["new", "persisting", "unseen"];
const STATES = {
  new: "new", persisting: "old", unseen: "not seen", waived: "waived",
  fixed: "fixed", excused: "ended by the rules", unknown: "not known to be fixed",
};
const STATUSES = {
  out_of_tolerance: "out of tolerance", missing_in_observed: "missing",
  unexpected_in_observed: "unexpected", type_mismatch: "type mismatch",
};
const SEVERITY_RANK = { critical: 2, major: 1, minor: 0 };
const ROWS_AT_ONCE = 100;

// The packs

async function unpack(text) {
  const bytes = Uint8Array.from(atob(text), (char) => char.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

async function load() {
  const packed = await unpack(packs.dataset.rows);
  const columns = packed.devices ?? (await unpack(packs.dataset.devices));
  const devices = columns.id.map((id, n) => {
    const labels = Object.entries(columns.labels)
      .filter(([, label]) => label.values[label.ofDevice[n]] !== null)
      .map(([name, label]) => `${name}=${label.values[label.ofDevice[n]]}`);
    const presence = columns.presence[n];
    const isSeen = presence === "compared";
    const text = [id, ...labels, isSeen ? "" : presence].join("\n").toLowerCase();
    return { id, labels, presence, isSeen, text, lastSeen: columns.lastSeen[n], deviations: columns.deviations[n] };
  });
  let number = 0;
  const rows = packed.kind.map((kind, n) => {
    const [finding, state, path, status, severity, unit, waiver] = packed.kinds[kind];
    const [wanted, observed, delta, allowed] = packed.details.map((column) => column[n]);
    const text = [path, wanted, observed, STATUSES[status], status && severity, waiver].join("\n").toLowerCase();
    const used = allowed ? Math.abs(delta) / allowed : 0;
    const device = devices[(number += packed.step[n])];
    return { device, finding, state, path, status, severity, unit, waiver, wanted, observed, delta, allowed, used, text };
  });
  rows.sort((a, b) => SEVERITY_RANK[b.severity] - SEVERITY_RANK[a.severity] || b.used - a.used || Math.abs(b.delta) - Math.abs(a.delta));
  return { devices, rows };
}

const loaded = load();

// Pieces of the page

function element(name, className, ...children) {
  const made = Object.assign(document.createElement(name), { className });
  made.append(...children.flat());
  return made;
}

function link(query, shown = query) {
  return Object.assign(element("a", "data", shown), { href: `#q=${encodeURIComponent(query)}` });
}

const count = (number) => number.toLocaleString("en");
const counted = (number, one, many = `${one}s`) => `${count(number)} ${number === 1 ? one : many}`;

function figure(number, signDisplay = "auto") {
  const isPlain = number === 0 || (Math.abs(number) >= 1e-9 && Math.abs(number) < 1e15);
  return number.toLocaleString("en", { maximumSignificantDigits: 17, signDisplay, notation: isPlain ? "standard" : "scientific" });
}

// Marks the part of a string that the other one lacks.
function contrast(text, other) {
  if (!text.startsWith('"') || !other.startsWith('"') || text === other) return [text];
  const [mine, theirs] = [[...text], [...other]];
  const shorter = Math.min(mine.length, theirs.length);
  let [start, end] = [0, 0];
  while (start < shorter && mine[start] === theirs[start]) start++;
  while (start + end < shorter && mine.at(-1 - end) === theirs.at(-1 - end)) end++;
  const cut = (from, to) => mine.slice(from, to).join("");
  return [cut(0, start), element("mark", "", cut(start, mine.length - end)), cut(mine.length - end)];
}

function cellsOf(row) {
  const when = row.state === "unseen" ? `not seen since ${row.device.lastSeen}` : STATES[row.state];
  const isSevere = row.status && row.severity !== "major";
  const scale = row.used < 10 ? 10 : 1;
  const times = Math.floor(row.used * scale + 1e-9) / scale;
  return {
    Device: link(row.device.id),
    Path: element("span", "data", row.path),
    Status: [
      [when, STATUSES[row.status], row.waiver].filter(Boolean).join(", "),
      isSevere ? [" ", element("span", `badge ${row.severity}`, row.severity)] : [],
    ].flat(),
    Wanted: row.wanted && element("span", "data", contrast(row.wanted, row.observed)),
    Observed: row.observed && element("span", "data", contrast(row.observed, row.wanted)),
    Delta: row.delta === null ? "" : `${figure(row.delta, "exceptZero")} ${row.unit ?? ""}`.trim(),
    Allowed: row.allowed === null ? "" : figure(row.allowed) + (times > 1 ? ` (${figure(times)}×)` : ""),
  };
}

function table(items, cellsOf) {
  if (!items.length) return "";
  const [body, more] = [element("tbody", ""), element("button", "")];
  const align = (name) => (["Delta", "Allowed", "Devices"].includes(name) ? "number" : "");
  function addRows() {
    for (const item of items.slice(body.rows.length, body.rows.length + ROWS_AT_ONCE)) {
      const cells = Object.entries(cellsOf(item)).map(([name, content]) => {
        const cell = element("td", align(name), content);
        cell.dataset.name = name;
        return cell;
      });
      body.append(element("tr", "", cells));
    }
    more.textContent = `Show more: ${counted(items.length - body.rows.length, "row")} left`;
    more.hidden = body.rows.length === items.length;
  }
  more.addEventListener("click", addRows);
  addRows();
  const names = Object.keys(cellsOf(items[0])).map((name) => element("th", align(name), name));
  return element("div", "", element("table", "cards", element("thead", "", element("tr", "", names)), body), more);
}

function standing(device) {
  const drift = counted(device.deviations, "deviating leaf", "deviating leaves");
  if (device.presence === "untargeted" && !device.deviations) return "seen, with nothing to judge";
  if (device.isSeen) return device.deviations ? drift : "conforms";
  return `${device.presence}, ${device.lastSeen ? `last seen on ${device.lastSeen} with ${drift}` : "not seen since the history starts"}`;
}

const tags = (device) => device.labels.flatMap((label) => [element("span", "badge", link(label)), " "]);

function command(id) {
  const word = /^[\w@%+=:,./-]+$/.test(id) ? id : `'${id.replaceAll("'", "'\\''")}'`;
  return element("code", "", `${packs.dataset.command} ${id.startsWith("-") ? "-- " : ""}${word}`);
}

// What a filter finds

function aboutOneDevice(device, rows) {
  const own = rows.filter((row) => row.device === device && (!state.value || row.state === state.value));
  const packed = rows.filter((row) => row.device === device && OPEN.includes(row.state)).length;
  own.sort((a, b) => OPEN.includes(b.state) - OPEN.includes(a.state));
  const lead = packed < device.deviations ? `Only ${count(packed)} of them fit on this page. For all: ` : "Its history: ";
  return [
    element("h2", "", element("span", "data", device.id), `: ${standing(device)}`),
    element("p", "", tags(device)),
    table(own, cellsOf),
    element("p", "muted", lead, command(device.id)),
  ];
}

function aboutMatches(query, { devices, rows }) {
  const isLabel = query.includes("=") && devices.some((device) => device.labels.includes(query));
  const wanted = query.toLowerCase().split(/\s+/).filter(Boolean);
  const matches = (device, text = "") =>
    isLabel ? device.labels.includes(query) : wanted.every((word) => device.text.includes(word) || text.includes(word));
  const states = state.value ? [state.value] : OPEN;
  const found = rows.filter((row) => states.includes(row.state) && matches(row.device, row.text));
  const named = query ? devices.filter((device) => matches(device)) : [];
  const isPartial = Number(states.every((one) => OPEN.includes(one)) ? packs.dataset.openLeftOut : packs.dataset.leftOut) > 0;

  const kind = state.value ? `: ${STATES[state.value]}` : " with open drift";
  const onDevices = counted(new Set(found.map((row) => row.device)).size, "device");
  const parts = [element("h2", "", `${isPartial ? "At least " : ""}${counted(found.length, "leaf", "leaves")}${state.value ? "" : kind} on ${onDevices}${state.value ? kind : ""}`)];
  const missed = named.filter((device) => !device.isSeen);
  if (named.length && packs.dataset.devices) {
    const drifting = named.filter((device) => device.isSeen && device.deviations).length;
    const conforming = named.length - drifting - missed.length;
    parts.push(element("p", "", `${counted(named.length, "device has", "devices have")} this in the id or labels: ${count(drifting)} with drift, ${count(conforming)} conforming, ${count(missed.length)} not seen.`));
  } else if (query && !found.length && packs.dataset.devices) {
    parts.push(element("p", "", "No device has this id or label."));
  } else if (query && !found.length) {
    parts.push(element("p", "", "If this is a device, it is not on this page. Run ", command(query)));
  }
  const byPath = new Map();
  for (const row of found) byPath.set(row.path, (byPath.get(row.path) ?? 0) + 1);
  if (byPath.size > 1) {
    const commonest = [...byPath].sort((a, b) => b[1] - a[1]).slice(0, 8);
    parts.push(element("p", "muted", "Devices by path: ", commonest.flatMap(([path, devices]) => [element("span", "badge", `${path} ${count(devices)}`), " "])));
  }
  parts.push(table(found, cellsOf));
  const listed = state.value ? [] : found.length ? missed : named;
  parts.push(table(listed, (device) => ({ Device: link(device.id), Labels: tags(device), Standing: standing(device) })));
  return parts;
}

// The filter lives in the address, so that Back, Forward and links all go through `follow`.

let [isFiltering, scrolledTo] = [false, 0];

async function showResults() {
  const data = await loaded;
  const query = words.value.trim();
  const wasFiltering = isFiltering;
  isFiltering = Boolean(query || state.value);
  if (isFiltering && !wasFiltering) scrolledTo = scrollY;
  const device = data.devices.find((one) => one.id === query);
  results.replaceChildren(...(!isFiltering ? [] : device ? aboutOneDevice(device, data.rows) : aboutMatches(query, data)));
  document.getElementById("command")?.replaceChildren(device ? command(query).textContent : `${packs.dataset.command} DOC_ID`);
  [results.hidden, overview.hidden] = [!isFiltering, isFiltering];
  if (isFiltering || wasFiltering) scrollTo(0, isFiltering ? 0 : scrolledTo);
}

function follow() {
  const filter = new URLSearchParams(location.hash.slice(1));
  [words.value, state.value] = [filter.get("q") ?? "", filter.get("state") ?? ""];
  showResults();
}

function onInput() {
  const filter = new URLSearchParams(Object.entries({ q: words.value, state: state.value }).filter(([, value]) => value));
  history[location.hash.includes("=") ? "replaceState" : "pushState"](null, "", `#${filter}`);
  showResults();
}

async function fillFinding(details) {
  const rows = (await loaded).rows.filter((row) => row.finding === Number(details.dataset.finding));
  const leftOut = details.dataset.devices - rows.length;
  details.append(table(rows, cellsOf), leftOut ? element("p", "muted", `${counted(leftOut, "more device")} did not fit on this page.`) : "");
}

words.addEventListener("input", onInput);
state.addEventListener("change", onInput);
addEventListener("hashchange", follow);
addEventListener("pageshow", follow);
for (const details of document.querySelectorAll(".finding")) {
  details.addEventListener("toggle", () => fillFinding(details), { once: true });
}
