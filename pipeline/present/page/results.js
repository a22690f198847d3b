// What a filter finds. A filter is some free `text`, and `terms`: pairs such as ["path", "/fw"].
// Terms match exactly. Those of one kind, or one label, are alternatives, as with --where.
const OF_DEVICES = ["device", "label", "presence"];

const address = (terms, text = "") => `#${new URLSearchParams([...terms, ...(text ? [["q", text]] : [])])}`;
const isSame = (one, other) => one[0] === other[0] && one[1] === other[1];
const valuesOf = (terms, kind) => terms.filter((term) => term[0] === kind).map((term) => term[1]);

function wordsOf([kind, value], { labels }) {
  if (kind === "label" && labels.has(value)) return joined([labels.get(value).name, labels.get(value).value], "=");
  return kind === "path" ? shownPath(value) : Object.hasOwn(WORDS[kind] ?? {}, value) ? WORDS[kind][value] : shown(value);
}

// A link that narrows a filter by one more term.
function narrowing({ terms, text }, term, data, ...more) {
  const href = address([...terms.filter((other) => !isSame(other, term)), term], text);
  return Object.assign(element("a", "", wordsOf(term, data), more), { href });
}

const deviceLink = ({ id }) => Object.assign(element("a", "", shown(id)), { href: address([], id) });
const badges = (links) => spaced(links.map((link) => element("span", "badge", link)));

function matching({ terms, text }, { devices, rows, labels }) {
  const alternatives = new Map();
  for (const [kind, value] of terms) {
    const key = kind === "label" ? `label ${labels.get(value)?.name ?? value.split("=")[0]}` : kind;
    alternatives.set(key, { kind, values: [...(alternatives.get(key)?.values ?? []), value] });
  }
  if (!alternatives.has("state")) alternatives.set("state", { kind: "state", values: valuesOf(terms, "waiver").length ? ["waived"] : OPEN });
  const [ofDevices, ofRows] = [true, false].map((wanted) => [...alternatives.values()].filter(({ kind }) => OF_DEVICES.includes(kind) === wanted));
  const has = (device, kind, value) => (kind === "label" ? device.labels.includes(value) : value === (kind === "device" ? device.id : device.presence));
  const isChosen = (device) => ofDevices.every(({ kind, values }) => values.some((value) => has(device, kind, value)));
  const words = folded(text).split(/\s+/).filter(Boolean);
  const inDevice = (device, word) => (device.text ??= folded([device.id, ...device.labels].join("\n"))).includes(word);
  const inRow = (row, word) => (row.text ??= folded([row.path, row.wanted, row.observed, row.reason, row.source].join("\n"))).includes(word);
  return {
    states: alternatives.get("state").values,
    rows: rows.filter(
      (row) => ofRows.every(({ kind, values }) => values.includes(row[kind])) && isChosen(row.device) && words.every((word) => inDevice(row.device, word) || inRow(row, word)),
    ),
    devices: devices.filter((device) => isChosen(device) && words.every((word) => inDevice(device, word))),
  };
}

function rowTable(rows, filter, data) {
  const link = (kind, value) => (value ? narrowing(filter, [kind, value], data) : "");
  return table(rows, (row) => {
    const scale = row.used < 10 ? 10 : 1;
    const times = Math.floor(row.used * scale + 1e-9) / scale;
    const isUnseen = ["unseen", "gone"].includes(row.state);
    const state = isUnseen && row.device.lastSeen ? `not seen since ${row.device.lastSeen}` : WORDS.state[row.state];
    const cause = OPEN.includes(row.state) || isUnseen ? (CAUSES[row.cause] ?? "cause not known") : "";
    return {
      Device: deviceLink(row.device),
      Path: link("path", row.path),
      Status: [
        state, row.status ? [", ", link("status", row.status)] : "", row.reason ? [": ", shown(row.reason)] : "",
        row.severity && row.severity !== "major" ? [" ", element("span", `badge ${row.severity}`, link("severity", row.severity))] : "",
      ],
      Wanted: [row.wanted && contrast(row.wanted, row.observed), row.source ? [" ", element("small", "source", shown(row.source))] : ""],
      Observed: row.observed && contrast(row.observed, row.wanted),
      Delta: row.delta === null ? "" : [figure(row.delta, "exceptZero"), row.unit ? [" ", element("bdi", "", spelled(row.unit))] : ""],
      Allowed: row.allowed === null ? "" : figure(row.allowed) + (times > 1 ? ` (${figure(times)}×)` : ""),
      Since: row.since ? [row.since, " ", element("small", "", cause), " ", row.problem && !valuesOf(filter.terms, "problem").length ? element("small", "", narrowing({ terms: [] }, ["problem", row.problem], data)) : ""] : "",
    };
  });
}

function standing(device) {
  const drift = counted(device.deviations, "deviating leaf", "deviating leaves");
  if (device.presence === "compared") return device.deviations ? drift : "conforms";
  const [presence, verb] = { untargeted: ["seen with nothing to judge", "compared"], gone: ["absent", "seen"] }[device.presence] ?? [device.presence, "seen"];
  return `${presence}, ${device.lastSeen ? `last ${verb} on ${device.lastSeen} with ${drift}` : `not ${verb} since the history starts`}`;
}

const tags = (device, filter, data) => badges(device.labels.map((label) => narrowing(filter, ["label", label], data)));
const warning = (...parts) => element("p", "warning", parts);
const onlyAPart = (...parts) => warning(parts, " A page for one part of the fleet holds more: ", element("code", "", "twindiff html --where NAME=VALUE"));

// The titles of the rows' problems, as the overview has them.
function titlesOf(rows) {
  const ids = new Set(rows.map((row) => row.problem));
  const lines = [...document.querySelectorAll(".problem")].filter((one) => ids.has(one.dataset.id)).map((one) => one.querySelector("summary"));
  const more = lines.length > 5 ? element("li", "muted", "And more.") : "";
  const caption = lines.length ? element("li", "muted", "The problems that these are in, each as a whole:") : "";
  return element("ul", "titles", caption, lines.slice(0, 5).map((line) => element("li", "", [...line.cloneNode(true).childNodes])), more);
}

// Links to the commonest values of some kind among rows, each with its count.
function choices(kind, counts, filter, data, isPart, most) {
  const links = counts.slice(0, most).map(([value, rows]) => narrowing(filter, [kind, value], data, element("small", "", ` (${isPart ? "at least " : ""}${count(rows)})`)));
  return [badges(links), counts.length > most ? `and ${count(counts.length - most)} more, which can be typed` : ""];
}

function pathsOf(rows, filter, data, isPart) {
  const counts = tally(rows, (row) => [row.path]);
  return counts.length > 1 ? element("p", "muted", "By path: ", choices("path", counts, filter, data, isPart, 12)) : "";
}

function aboutOneDevice(device, { terms }, data) {
  const own = data.rows.filter((row) => row.device === device);
  const open = own.filter((row) => [...OPEN, "gone"].includes(row.state));
  return [
    element("h2", "", shown(device.id), `: ${standing(device)}`),
    terms.length ? warning("This is all of the device: the other filters are not applied.") : "",
    element("p", "", tags(device, { terms: [] }, data)),
    titlesOf(open),
    rowTable([...open, ...own.filter((row) => !open.includes(row))], { terms: [] }, data),
    open.length < device.deviations ? onlyAPart(`Only ${count(open.length)} of them fit on this page.`) : "",
    element("p", "muted", "All of it, and its history: ", command("show", device.id)),
  ];
}

// How many rows there are in all, if the page lacks some: a number, or null if it cannot tell.
function totalOf({ terms, text }, found, { rows, totals }) {
  const ofTheStates = found.states.reduce((sum, state) => sum + (totals.state[state] ?? 0), 0);
  if (rows.filter((row) => found.states.includes(row.state)).length === ofTheStates) return found.rows.length;
  if (!text && terms.every(([kind]) => kind === "state")) return ofTheStates;
  return !text && terms.length === 1 && terms[0][0] === "problem" ? (found.rows[0]?.ofItsProblem ?? null) : null;
}

// Says which of the filter's parts name nothing, so that an empty result is not taken for all clear.
function doubts(filter, data) {
  const notes = [];
  if (filter.text && data.hasAllDevices) notes.push(warning("No device has the id ", shown(filter.text), ". Below is what contains this text."));
  else if (filter.text) notes.push(warning("Below is what contains this text. If it is an id, that device is not on this page: run ", command("show", filter.text)));
  if (filter.text && data.labelsLeftOut) notes.push(warning(`The page lacks ${counted(data.labelsLeftOut, "label")}, which --where can choose by.`));
  for (const label of valuesOf(filter.terms, "label").filter((one) => !data.labels.has(one))) {
    notes.push(warning("No device on this page has the label ", shown(label), "."));
  }
  for (const path of valuesOf(filter.terms, "path").filter((one) => !data.paths.has(one))) {
    const others = { ...filter, terms: filter.terms.filter((term) => !isSame(term, ["path", path])) };
    const near = [...data.paths].filter((one) => folded(one).includes(folded(path))).slice(0, 12);
    notes.push(warning("No row on this page has the path ", shownPath(path), near.length ? ". These contain it: " : ".", badges(near.map((one) => narrowing(others, ["path", one], data)))));
  }
  return notes;
}

function aboutTheirDevices(filter, found, data) {
  const isAboutDevices = filter.terms.every(([kind]) => OF_DEVICES.includes(kind));
  const devices = found.devices.filter((device) => filter.text || valuesOf(filter.terms, "device").length || device.presence !== "gone");
  if (!isAboutDevices || !devices.length) return [];
  const unjudged = devices.filter((device) => device.presence !== "compared");
  const drifting = devices.filter((device) => device.presence === "compared" && device.deviations).length;
  const presences = valuesOf(filter.terms, "presence");
  const inAll = presences.reduce((sum, presence) => sum + (data.totals.presence[presence] ?? 0), 0);
  const isWhole = data.hasAllDevices || (presences.length === filter.terms.length && devices.length === inAll);
  const listed = found.rows.length ? unjudged : devices;
  return [
    element("h3", "", isWhole
      ? `${counted(devices.length, "device matches", "devices match")}: ${count(drifting)} with drift, ${count(devices.length - drifting - unjudged.length)} conforming, ${count(unjudged.length)} not judged`
      : `At least ${counted(devices.length, "device matches", "devices match")}`),
    isWhole ? "" : onlyAPart("This page does not hold every device."),
    table(listed, (device) => ({ Device: deviceLink(device), Labels: tags(device, filter, data), Standing: standing(device) })),
  ];
}

function aboutMatches(filter, data) {
  const found = matching(filter, data);
  const total = totalOf(filter, found, data);
  const isPart = total !== found.rows.length;
  const what = found.states === OPEN ? "with open drift" : `(${found.states.map((state) => WORDS.state[state] ?? spelled(state)).join(", ")})`;
  const leaves = `${total === null ? "At least " : ""}${counted(total ?? found.rows.length, "leaf", "leaves")} ${what}`;
  const devices = counted(new Set(found.rows.map((row) => row.device)).size, "device");
  const isLikeAnId = () => data.devices.some(({ id }) => id.toLowerCase().includes(filter.text.toLowerCase()));
  const isUnknownId = filter.text && !filter.terms.length && (!found.rows.length || isLikeAnId());
  const counts = `${leaves} on ${isPart && total !== null ? "at least " : ""}${devices}`;
  const aboutRows = [
    isPart ? onlyAPart(total === null ? "This page holds only a part of the rows, so there may be more." : `Only ${count(found.rows.length)} of them fit on this page.`) : "",
    titlesOf(found.states === OPEN ? found.rows : []),
    pathsOf(found.rows, filter, data, isPart),
    handOver(found.rows, data, `drift-${page.date}`, isPart),
    rowTable(found.rows, filter, data),
  ];
  const aboutDevices = aboutTheirDevices(filter, found, data);
  return [
    element("h2", "", isUnknownId ? (data.hasAllDevices ? "No such device" : "Not on this page") : counts),
    ...doubts(filter, data),
    isUnknownId && found.rows.length ? element("h3", "", counts) : "",
    ...(valuesOf(filter.terms, "presence").length ? [...aboutDevices, ...aboutRows] : [...aboutRows, ...aboutDevices]),
  ];
}

function aboutOneProblem({ id, devices }, data) {
  const isClosed = devices === "0";
  const rows = data.rows.filter((row) => row.problem === id && OPEN.includes(row.state) !== isClosed);
  const filter = { terms: [["problem", id], ...tally(rows, (row) => [isClosed && row.state]).map(([state]) => ["state", state])] };
  const isPart = isClosed ? page.isPart === "True" : !rows.length || rows.length < rows[0].ofItsProblem;
  return [
    pathsOf(rows, filter, data, isPart),
    isPart ? onlyAPart("This page holds only a part of its rows.", isClosed ? "" : [" For all: ", command("problems", id, "--format", "csv"), "."]) : "",
    handOver(rows, data, id, isPart),
    rowTable(rows, filter, data),
  ];
}
