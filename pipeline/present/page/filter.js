// The search box, the pickers and the chips. The filter lives in the URL, so that Back, Forward and
// links all go through `follow`.
const [box, chips, results] = ["words", "chips", "results"].map((id) => document.getElementById(id));
const KINDS = ["device", "label", "path", "problem", "waiver", ...Object.keys(WORDS)];
const pickers = [...document.querySelectorAll(".picker")];
const SEPARATOR = /([\s,;]+)/;
const LONGEST_NAME = 20; // In words.
let picked = [];
let cameFrom = null;

// Returns a function that finds the term for a text: as typed, or else in another case if only one fits.
function lookUp(entries) {
  const [exact, byFolded] = [new Map(entries), new Map()];
  for (const [text, term] of entries) byFolded.set(folded(text), byFolded.has(folded(text)) ? null : term);
  return (text) => exact.get(text) ?? byFolded.get(folded(text));
}

// Returns the term that a text names. A value of several words names its label, or `New York` would be the state `new` and a word.
function termFor(text, data) {
  data.named ??= lookUp([
    ...[...data.labels].filter(([, { value }]) => SEPARATOR.test(value)).map(([label, { value }]) => [value, ["label", label]]),
    ...[...data.labels.keys()].map((label) => [label, ["label", label]]),
    ...[...data.paths].map((path) => [path, ["path", path]]),
    ...data.devices.map(({ id }) => [id, ["device", id]]),
  ]);
  if (data.named(text)) return data.named(text);
  if (/^p\d{6}-[0-9a-f]{4}(-\d+)?$/i.test(text)) return ["problem", `P${text.slice(1).toLowerCase()}`];
  for (const [kind, words] of Object.entries(WORDS)) {
    const [value] = Object.entries(words).find((names) => names.includes(text.toLowerCase())) ?? [];
    if (value) return [kind, value];
  }
  return null;
}

// Guesses the term for an unknown word, which may be a path, a label, or one more id in a list.
function guessAt(word, listed, { labels, labelNames }) {
  if (word.startsWith("/")) return ["path", word];
  if (labelNames.some((name) => word.startsWith(`${name}=`))) return ["label", word];
  const [label] = (listed.hasCommas && [...labels].find(([, { value }]) => folded(value) === folded(word))) || [];
  if (label) return ["label", label];
  return listed.ids > (listed.hasCommas ? 0 : 1) ? ["device", word] : null;
}

// Parses the search box. Unless it holds one id, the longest runs of words that name something become terms,
// as in `site=São Paulo /firmware`, and the other words are free text.
function filterInForce(data) {
  const [kind, id] = (box.value && (termFor(box.value, data) ?? termFor(box.value.trim(), data))) || [];
  if (kind === "device") return { device: data.byId.get(id), terms: picked, text: box.value };
  const [pieces, terms, free] = [box.value.split(SEPARATOR), [...picked], []];
  const listed = { hasCommas: /[,;]/.test(box.value), ids: pieces.filter((word) => termFor(word, data)?.[0] === "device").length };
  for (let start = 0, end; start < pieces.length; start = end + 1) {
    const run = () => pieces.slice(start, end).join("");
    for (end = Math.min(pieces.length, start + 2 * LONGEST_NAME - 1); end > start + 1 && !termFor(run(), data); end -= 2);
    if (!run()) continue;
    const term = termFor(run(), data) ?? guessAt(run(), listed, data);
    if (!term) free.push(run());
    else if (!terms.some((other) => isSame(other, term))) terms.push(term);
  }
  return { terms, text: free.join(" ") };
}

function go(terms, text, { isSameEntry = false } = {}) {
  history[isSameEntry ? "replaceState" : "pushState"](null, "", address(terms, text));
  return follow();
}

function chipsOf({ terms, text, device }, data) {
  const chip = (kind, words, ...without) => {
    const remove = button([element("small", "", kind), " ", words, " ×"], async () => {
      await go(...without);
      (chips.querySelector("button") ?? cameFrom?.element ?? box).focus({ preventScroll: true });
    });
    return Object.assign(remove, { className: "chip", title: "Remove this filter" });
  };
  const all = terms.map((term) => chip(term[0], wordsOf(term, data), terms.filter((other) => other !== term), text));
  if (text) all.push(chip(device ? "device" : "contains", shown(text), terms, ""));
  return all.length ? [...all, Object.assign(chip("", "", [], ""), { id: "clear", className: "", title: "", textContent: "Clear all" })] : [];
}

async function show() {
  const data = await loaded;
  const filter = filterInForce(data);
  const [was, is] = [!results.hidden, Boolean(filter.text || filter.terms.length)];
  const focused = document.activeElement;
  const losesFocus = focused !== box && (is || results.contains(focused));
  if (is && !was) cameFrom = { scrollY, element: focused.closest("#overview") ? focused : box };
  for (const picker of pickers) picker.open = false;
  chips.replaceChildren(...spaced(chipsOf(filter, data)));
  results.replaceChildren(...(!is ? [] : filter.device ? aboutOneDevice(filter.device, filter, data) : aboutAFilter(filter, data)));
  results.hidden = !is;
  document.body.classList.toggle("filtering", is);
  if (losesFocus) (is ? results : cameFrom.element).focus({ preventScroll: true });
  if (is || was) scrollTo(0, is ? 0 : cameFrom.scrollY);
}

function follow() {
  const given = new URLSearchParams(location.hash.slice(1));
  picked = [...given].filter(([kind]) => KINDS.includes(kind));
  if (box.value !== (given.get("q") ?? "")) box.value = given.get("q") ?? "";
  return show();
}

// Lists a picker's choices, each counted among the rows that match the rest of the filter.
async function fillPicker(picker) {
  const data = await loaded;
  const inForce = filterInForce(data);
  const filter = inForce.device ? { terms: picked, text: "" } : inForce;
  const line = (title, kind, isOwn, countsOf, more = []) => {
    const found = matching({ ...filter, terms: [...filter.terms.filter((term) => term[0] !== kind || !isOwn(term[1])), ...more] }, data);
    const counts = countsOf(found);
    const isExact = { presence: data.hasAllDevices, label: !isPart(found) }[kind] ?? found.isExact;
    return counts.length ? element("p", "choices", element("b", "", title), " ", choices(kind, counts, filter, data, isExact, 60)) : "";
  };
  const ofRows = (title, kind, more) => line(title, kind, () => true, (found) => tally(found.toCount, (row) => [row[kind]]), more);
  const ofLabel = (name) => {
    const isOwn = (text) => data.labels.get(text)?.name === name;
    return line(shown(name), "label", isOwn, (found) => {
      const counts = new Map(tally(found.rows, (row) => row.device.labels.filter(isOwn)));
      return [...counts, ...[...data.labels.keys()].filter((text) => isOwn(text) && !counts.has(text)).map((text) => [text, 0])];
    });
  };
  const lines = {
    label: () => data.labelNames.map(ofLabel),
    path: () => [ofRows("", "path")],
    status: () => [
      ofRows("Status", "status"),
      ofRows("Severity", "severity"),
      ofRows("Change", "state", Object.keys(WORDS.state).map((state) => ["state", state])),
      line("Devices", "presence", () => true, (found) => tally(found.devices, ({ presence }) => [WORDS.presence[presence]])),
    ],
  }[picker.dataset.kind]().filter(Boolean);
  picker.lastElementChild.replaceChildren(...(lines.length ? lines : ["There is nothing to choose from."]));
}

box.addEventListener("input", () => go(picked, box.value, { isSameEntry: location.hash.includes("q=") }));
box.addEventListener("keydown", async (event) => {
  if (event.key !== "Enter" || event.isComposing) return;
  const { terms, text } = filterInForce(await loaded);
  go(terms, text, { isSameEntry: true });
});
addEventListener("hashchange", follow);
addEventListener("pageshow", follow);
for (const picker of pickers) {
  picker.addEventListener("toggle", () => {
    if (!picker.open) return;
    for (const other of pickers) other.open = other === picker;
    fillPicker(picker);
  });
}
// An open picker covers the page, so it closes when anything else gets the focus or a click.
for (const type of ["focusin", "pointerdown"]) {
  addEventListener(type, ({ target }) => pickers.forEach((picker) => (picker.open &&= target === window || picker.contains(target))));
}
addEventListener("keydown", (event) => {
  const picker = pickers.find(({ open }) => open);
  if (event.key !== "Escape" || !picker) return;
  picker.open = false;
  picker.firstElementChild.focus();
});
// Tells the CSS the search bar's height, which changes with its chips, so that a focused element scrolls clear of it.
new ResizeObserver(([{ target }]) => document.documentElement.style.setProperty("--bar", `${target.offsetHeight}px`)).observe(box.parentElement);
for (const details of document.querySelectorAll(".problem")) {
  details.addEventListener("toggle", async () => details.append(...aboutOneProblem(details.dataset.id, await loaded)), { once: true });
}
document.getElementById("unfold")?.addEventListener("click", ({ target }) => {
  const rest = document.querySelector(".folded");
  rest.className = "";
  target.hidden = true;
  rest.querySelector("summary").focus();
});
