// What a filter finds. A filter is some free `text`, and `terms`: pairs such as ["path", "/fw"].
// Terms match exactly. Terms of one kind, or of one label, are alternatives, as with --where.
const OF_DEVICES = ["device", "label", "presence"];

const address = (terms, text = "") => `#${new URLSearchParams([...terms, ...(text ? [["q", text]] : [])])}`;
const isSame = (one, other) => one[0] === other[0] && one[1] === other[1];
const valuesOf = (terms, kind) => terms.filter((term) => term[0] === kind).map((term) => term[1]);

function wordsOf([kind, value], { labels, rows }) {
  if (kind === "waiver") return shown(rows.find((row) => row.waiver === value)?.reason ?? "one that covers nothing here");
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

function matching({ terms, text }, { devices, rows, labels, groups, hasAllGroups }) {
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
  const isAskedFor = (row) => ofRows.every(({ kind, values }) => values.includes(row[kind]));
  const found = rows.filter((row) => isAskedFor(row) && isChosen(row.device) && words.every((word) => inDevice(row.device, word) || inRow(row, word)));
  // Groups have no devices or values, so a filter on either can count only the rows on the page.
  const byGroups = groups && !ofDevices.length && !words.length;
  const toCount = byGroups ? groups.filter(isAskedFor) : found;
  return {
    states: alternatives.get("state").values,
    rows: found,
    toCount: sumOf(toCount) < found.length ? found : toCount,
    isExact: !groups || (byGroups && hasAllGroups),
    devices: devices.filter((device) => isChosen(device) && words.every((word) => inDevice(device, word))),
  };
}

function rowTable(rows, filter, data) {
  const link = (kind, value) => (value ? narrowing(filter, [kind, value], data) : "");
  return table(rows, (row) => {
    const scale = row.size < 10 ? 10 : 1;
    const times = Math.floor(row.size * scale + 1e-9) / scale;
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
  if (!device.presence) return "not on this page";
  const drift = counted(device.deviations, "deviation");
  if (device.presence === "compared") return device.deviations ? drift : "conforms";
  const [presence, verb] = { untargeted: ["seen with nothing to judge", "compared"], gone: ["absent", "seen"] }[device.presence] ?? [device.presence, "seen"];
  return `${presence}, ${device.lastSeen ? `last ${verb} on ${device.lastSeen} with ${drift}` : `not ${verb} since the history starts`}`;
}

const tags = (device, filter, data) => badges(device.labels.map((label) => narrowing(filter, ["label", label], data)));
const warning = (...parts) => element("p", "warning", parts);
const soManyFit = (number) => `${number ? `Only ${count(number)}` : "None"} of them fit on this page.`;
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
function choices(kind, counts, filter, data, isExact, most) {
  const links = counts.slice(0, most).map(([value, rows]) => narrowing(filter, [kind, value], data, element("small", "", ` (${isExact ? "" : "at least "}${count(rows)})`)));
  const rest = button(`Show ${count(counts.length - most)} more`, () => {
    const [first, ...others] = choices(kind, counts.slice(most), filter, data, isExact, ROWS_A_TABLE).flat();
    rest.after(first, ...others);
    first.querySelector("a").focus();
    rest.remove();
  });
  return [badges(links), counts.length > most ? rest : ""];
}

function pathsOf(found, filter, data) {
  const counts = tally(found.toCount, (row) => [row.path]);
  return counts.length > 1 ? element("p", "muted choices", "By path: ", choices("path", counts, filter, data, found.isExact, 12)) : "";
}

const deviceTable = (devices, filter, data) => table(devices, (device) => ({ Device: deviceLink(device), Labels: tags(device, filter, data), Standing: standing(device) }));

function aboutOneDevice(device, { terms }, data) {
  const own = data.rows.filter((row) => row.device === device);
  const open = own.filter((row) => [...OPEN, "gone"].includes(row.state));
  return [
    element("h2", "", shown(device.id), `: ${standing(device)}`),
    terms.length ? warning("This is all of the device: the other filters are not applied.") : "",
    element("p", "", tags(device, { terms: [] }, data)),
    titlesOf(open),
    rowTable([...open, ...own.filter((row) => !open.includes(row))], { terms: [] }, data),
    open.length < device.deviations ? onlyAPart(soManyFit(open.length)) : "",
    element("p", "muted", "All of it, and its history: ", command("show", device.id)),
  ];
}

// The heading and the explanation for an id that is not on the page.
function unknownDevice(id, { hasAllDevices }) {
  if (!hasAllDevices) return ["Not on this page", ["No device on this page has the id ", shown(id), ". To look in the report: ", command("show", id)]];
  if (page.where) return ["Not among these devices", ["No device with ", shown(page.where), " has the id ", shown(id), ". To look in the whole fleet: ", command("show", id)]];
  return ["No such device", ["No device has the id ", shown(id), "."]];
}

// Says which of the filter's parts name nothing, so that an empty result is not taken for all clear.
function doubts(filter, data) {
  const notes = valuesOf(filter.terms, "device").filter((id) => !data.byId.has(id)).map((id) => warning(unknownDevice(id, data)[1]));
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

// The devices that a filter lists beside its rows: the ones that it names, or else the ones not judged.
function listedDevices(filter, found) {
  const areNamed = valuesOf(filter.terms, "device").length;
  if (!filter.terms.every(([kind]) => OF_DEVICES.includes(kind))) return { devices: [], listed: [] };
  const devices = found.devices.filter((device) => filter.text || areNamed || device.presence !== "gone");
  return { devices, listed: found.rows.length && !areNamed ? devices.filter((device) => device.presence !== "compared") : devices };
}

function hasEveryDevice(filter, devices, data) {
  const presences = valuesOf(filter.terms, "presence");
  const inAll = presences.reduce((sum, presence) => sum + (data.presences[presence] ?? 0), 0);
  return data.hasAllDevices || (presences.length === filter.terms.length && devices.length === inAll);
}

function aboutTheirDevices(filter, { devices, listed }, data) {
  if (!devices.length) return [];
  const unjudged = devices.filter((device) => device.presence !== "compared").length;
  const drifting = devices.filter((device) => device.presence === "compared" && device.deviations).length;
  const [isWhole, matches] = [hasEveryDevice(filter, devices, data), counted(devices.length, "device matches", "devices match")];
  return [
    element("h3", "", isWhole ? `${matches}: ${count(devices.length - drifting - unjudged)} conforming, ${count(drifting)} drifting, ${count(unjudged)} not judged` : `At least ${matches}`),
    isWhole ? "" : onlyAPart("This page does not hold every device."),
    deviceTable(listed, filter, data),
  ];
}

function countsOf({ states, rows, toCount, isExact }) {
  const total = sumOf(toCount);
  const what = states === OPEN ? counted(total, "open deviation") : `${counted(total, "deviation")} (${states.map((state) => WORDS.state[state] ?? spelled(state)).join(", ")})`;
  const devices = counted(new Set(rows.map((row) => row.device)).size, "device");
  return `${isExact ? "" : "At least "}${what}${isExact && total === rows.length ? ` on ${devices}` : ""}`;
}

const isPart = ({ rows, toCount, isExact }) => !isExact || rows.length < sumOf(toCount);

function aboutAFilter(filter, data) {
  const found = matching(filter, data);
  const problems = valuesOf(filter.terms, "problem");
  const areOnlyProblems = problems.length === filter.terms.length && !filter.text;
  const closed = areOnlyProblems ? problems.filter((id) => !found.toCount.some((row) => row.problem === id)) : [];
  const isAllSaid = closed.length && closed.length === problems.length;
  return [...closed.flatMap((id) => aboutAClosedProblem(id, data)), ...(isAllSaid ? [] : aboutMatches(filter, found, data))];
}

function aboutMatches(filter, found, data) {
  const devices = listedDevices(filter, found);
  const isLikeAnId = () => data.devices.some(({ id }) => id.toLowerCase().includes(filter.text.toLowerCase()));
  const isUnknownId = filter.text && !filter.terms.length && (!found.rows.length || isLikeAnId());
  const [heading, note] = unknownDevice(filter.text, data);
  const hasMatches = found.rows.length || devices.devices.length;
  const aboutRows = [
    isPart(found) ? onlyAPart(found.isExact ? soManyFit(found.rows.length) : "This page holds only a part of the rows, so there may be more.") : "",
    titlesOf(found.states === OPEN ? found.toCount : []),
    pathsOf(found, filter, data),
    rowTable(found.rows, filter, data),
  ];
  const aboutDevices = aboutTheirDevices(filter, devices, data);
  const lacksSome = isPart(found) || (aboutDevices.length > 0 && !hasEveryDevice(filter, devices.devices, data));
  return [
    element("h2", "", isUnknownId ? heading : countsOf(found)),
    isUnknownId || (filter.text && !hasMatches) ? warning(note) : "",
    ...doubts(filter, data),
    isUnknownId && hasMatches ? element("h3", "", "What contains this text: ", countsOf(found)) : "",
    handOver(found.rows, devices.listed, data, `drift-${page.date}`, lacksSome),
    ...(valuesOf(filter.terms, "presence").length ? [...aboutDevices, ...aboutRows] : [...aboutRows, ...aboutDevices]),
  ];
}

// A ticket may name a problem that has closed since.
function aboutAClosedProblem(id, data) {
  const problem = data.closed.get(id);
  if (!problem) {
    const whose = page.where ? ["on the devices with ", shown(page.where)] : "in this report";
    const query = element("code", "", `twindiff query ${page.report} "FROM problems WHERE problem_id = '${id.replace(/[^\w-]/g, "")}'"`);
    return [element("h2", "", shown(id), " is not on this page"), warning("The page has the problems that are open ", whose, ", and those that closed in the last week. For any other: ", query)];
  }
  return [
    element("h2", "", shown(id), `: closed ${page.where ? "here " : ""}on ${problem.closed}`),
    element("p", "titles", problem.title_parts.map((part, n) => (n % 2 ? (part.startsWith("/") ? shownPath : shown)(part) : part))),
    ...lastDevices(problem, data),
  ];
}

function lastDevices({ problem_id: id, ids, recovered }, data) {
  const devices = ids.map((one) => data.byId.get(one) ?? { id: one, labels: [] });
  return [
    element("h3", "", `Its last ${recovered === 1 ? "device, as it stands" : `${counted(recovered, "device")}, as they stand`} now`),
    ids.length < recovered ? onlyAPart(soManyFit(ids.length)) : "",
    handOver([], devices, data, id, ids.length < recovered),
    deviceTable(devices, { terms: [] }, data),
  ];
}

function aboutOneProblem(id, data) {
  if (data.closed.has(id)) return lastDevices(data.closed.get(id), data);
  const filter = { terms: [["problem", id]], text: "" };
  const found = matching(filter, data);
  const lacksSome = isPart(found) || !found.rows.length;
  return [
    pathsOf(found, filter, data),
    lacksSome ? onlyAPart("This page holds only a part of its rows. For all: ", command("problems", id, "--format", "csv"), ".") : "",
    handOver(found.rows, [], data, id, lacksSome),
    rowTable(found.rows, filter, data),
  ];
}
