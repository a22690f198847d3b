// Unpacks the devices and rows that `pack.py` put into the page.
const page = document.getElementById("packs").dataset;
const OPEN = ["new", "persisting", "unseen"];
const SEVERITY_RANK = { critical: 2, major: 1, minor: 0 };

// The values that can be filtered on, with their captions. Other values are shown as they are.
const WORDS = {
  state: {
    new: "new", persisting: "still open", unseen: "not seen", gone: "long absent",
    waived: "waived", fixed: "fixed", retargeted: "met by a moved target", excused: "ended by the rules", unknown: "not known to be fixed",
  },
  status: {
    out_of_tolerance: "out of tolerance", missing_in_observed: "missing",
    unexpected_in_observed: "unexpected", type_mismatch: "type mismatch",
  },
  severity: { critical: "critical", major: "major", minor: "minor" },
  presence: { silent: "silent", rejected: "rejected", absent: "absent", untargeted: "untargeted" },
};

// Normalises text for the search, which ignores case, character width and joiners.
const folded = (text) => text.normalize("NFKC").toLowerCase().replace(/\p{Cf}/gu, "");

// Counts the rows in a list of rows, or of groups of rows.
const sumOf = (items) => items.reduce((sum, item) => sum + (item.rows ?? 1), 0);

async function unpack(text) {
  const bytes = Uint8Array.from(atob(text), (char) => char.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

async function load() {
  const packed = await unpack(page.rows);
  const columns = packed.devices ?? (await unpack(page.devices));
  // A label's key is its text, as `site=Oslo`.
  const labels = new Map();
  const textsByLabel = columns.labels.map(([name, { values }]) =>
    values.map((value) => value !== null && labels.set(`${name}=${value}`, { name, value }) && `${name}=${value}`),
  );
  const devices = columns.id.map((id, n) => ({
    id,
    labels: columns.labels.map(([, label], which) => textsByLabel[which][label.ofDevice[n]]).filter(Boolean),
    presence: columns.presence[n],
    lastSeen: columns.lastSeen[n],
    deviations: columns.deviations[n],
  }));
  const groupOf = ([problem, state, path, status, severity, waiver]) => ({ problem, state, path, status, severity: status && severity, waiver });
  let number = 0;
  const rows = packed.kind.map((kind, n) => {
    const [unit, reason, isReading, since, cause, source] = packed.kinds[kind].slice(6);
    const [wanted, observed, delta, allowed, size] = packed.details.map((column) => column[n]);
    return Object.assign(groupOf(packed.kinds[kind]), {
      device: devices[(number += packed.step[n])],
      size: isReading ? (size ?? Math.abs(delta) / allowed) : 0,
      unit, reason, since, cause, source, wanted, observed, delta, allowed,
    });
  });
  // If not all rows fit, `groups` has their counts. If the groups do not fit either, the smallest are left out.
  const totals = page.totals ? await unpack(page.totals) : undefined;
  const groups = totals?.groups.map((group) => ({ ...groupOf(group), rows: group.at(-1) }));
  rows.sort(
    (a, b) =>
      (SEVERITY_RANK[b.severity] ?? 0) - (SEVERITY_RANK[a.severity] ?? 0) ||
      b.size - a.size ||
      Math.abs(b.delta) - Math.abs(a.delta) ||
      (a.device.id < b.device.id ? -1 : a.device.id > b.device.id ? 1 : 0),
  );
  return {
    devices,
    rows,
    labels,
    groups,
    hasAllGroups: groups && sumOf(groups) === totals.rows,
    byId: new Map(devices.map((device) => [device.id, device])),
    paths: new Set([...rows, ...(groups ?? [])].map((row) => row.path)),
    closed: new Map((await unpack(page.closed)).map((problem) => [problem.problem_id, problem])),
    labelNames: columns.labels.map(([name]) => name),
    labelsLeftOut: columns.labelsLeftOut,
    hasAllDevices: !packed.devices,
    presences: packed.presences,
  };
}

const loaded = load();
