const words = document.getElementById("words");
const status = document.getElementById("status");

function applyFilter() {
  const wanted = words.value.toLowerCase().split(/\s+/).filter(Boolean);
  const isFiltering = wanted.length > 0 || status.value !== "";
  for (const section of document.querySelectorAll("section[data-filtered]")) {
    const rows = [...section.querySelectorAll("tbody tr")];
    for (const row of rows) {
      const summary = row.closest("details")?.querySelector("summary");
      const cells = [summary, ...row.cells].map((cell) => cell?.textContent ?? "");
      const text = cells.join(" ").toLowerCase();
      const statuses = (row.dataset.status ?? "").split(" ");
      const hasStatus = status.value === "" || statuses.includes(status.value);
      row.hidden = !(hasStatus && wanted.every((word) => text.includes(word)));
    }
    for (const table of section.querySelectorAll("table")) {
      const box = table.closest("details") ?? table;
      box.hidden = !table.querySelector("tbody tr:not([hidden])");
      if (isFiltering && box !== table) box.open = true;
    }
    const matching = rows.filter((row) => !row.hidden).length;
    section.querySelector("output").textContent =
      isFiltering && rows.length ? `${matching} of ${rows.length} rows match` : "";
  }
}

words.addEventListener("input", applyFilter);
status.addEventListener("change", applyFilter);
applyFilter();
