// The box, the pickers and the chips. The filter lives in the address, so that Back, Forward and
// links all go through `follow`.
const [box, chips, results] = ["words", "chips", "results"].map((id) => document.getElementById(id));
const KINDS = ["device", "label", "path", "problem", "waiver", ...Object.keys(WORDS)];
const pickers = [...document.querySelectorAll(".picker")];
let picked = [];
let cameFrom = null;

// The term that some typed text names, if it names one.
function termFor(text, data) {
  if (data.byId.has(text)) return ["device", text];
  if (text.startsWith("/")) return ["path", text];
  if (data.labels.has(text) || data.labelNames.some((name) => text.startsWith(`${name}=`))) return ["label", text];
  if (data.problems.has(text)) return ["problem", text];
  for (const [kind, words] of Object.entries(WORDS)) {
    const [value] = Object.entries(words).find((names) => names.includes(text.toLowerCase())) ?? [];
    if (value) return [kind, value];
  }
  return null;
}

// An id is looked up as it stands. Else the longest runs of words that name something become terms,
// as in `site=São Paulo /firmware`, and the other words are free text.
function filterInForce(data) {
  const device = data.byId.get(box.value) ?? data.byId.get(box.value.trim());
  if (device) return { device, terms: picked, text: box.value };
  const [pieces, terms, free] = [box.value.trim().split(/(\s+)/).slice(0, 99), [...picked], []];
  const isKnown = (text) => data.byId.has(text) || data.labels.has(text) || data.paths.has(text) || (/^[a-z ]+$/i.test(text) && termFor(text, data));
  for (let start = 0, end; start < pieces.length; start = end + 1) {
    for (end = pieces.length; end > start + 1 && !isKnown(pieces.slice(start, end).join("")); end -= 2);
    const text = pieces.slice(start, end).join("");
    const term = termFor(text, data);
    if (!term) free.push(text);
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
  results.replaceChildren(...(!is ? [] : filter.device ? aboutOneDevice(filter.device, filter, data) : aboutMatches(filter, data)));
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

// Each choice is counted among the rows that the rest of the filter leaves.
async function fillPicker(picker) {
  const data = await loaded;
  const inForce = filterInForce(data);
  const filter = inForce.device ? { terms: picked, text: "" } : inForce;
  const line = (title, kind, isOwn, countsOf) => {
    const others = { ...filter, terms: filter.terms.filter((term) => term[0] !== kind || !isOwn(term[1])) };
    const counts = countsOf(others);
    const isPart = kind === "presence" ? !data.hasAllDevices : page.isPart === "True";
    return counts.length ? element("p", "", element("b", "", title), " ", choices(kind, counts, filter, data, isPart, 60)) : "";
  };
  const ofRows = (title, kind, more = []) =>
    line(title, kind, () => true, (others) => tally(matching({ ...others, terms: [...others.terms, ...more] }, data).rows, (row) => [row[kind]]));
  const ofLabel = (name) => {
    const isOwn = (text) => data.labels.get(text)?.name === name;
    return line(shown(name), "label", isOwn, (others) => {
      const counts = new Map(tally(matching(others, data).rows, (row) => row.device.labels.filter(isOwn)));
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
      line("Devices", "presence", () => true, (others) => tally(matching(others, data).devices, ({ presence }) => [WORDS.presence[presence]])),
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
  picker.addEventListener("keydown", (event) => {
    if (event.key !== "Escape") return;
    picker.open = false;
    picker.firstElementChild.focus();
  });
}
for (const details of document.querySelectorAll(".problem")) {
  details.addEventListener("toggle", async () => details.append(...aboutOneProblem(details.dataset, await loaded)), { once: true });
}
document.getElementById("unfold")?.addEventListener("click", ({ target }) => {
  const rest = document.querySelector(".folded");
  rest.className = "";
  target.hidden = true;
  rest.querySelector("summary").focus();
});
