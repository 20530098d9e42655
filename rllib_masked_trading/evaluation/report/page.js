// What every page needs: tables that sort, and that say when they are wider than the screen.
for (const box of document.querySelectorAll(".scroll")) {
  const cue = Object.assign(document.createElement("p"), { className: "aside cue", hidden: true });
  cue.textContent = "Scroll sideways for more columns →";
  box.prepend(cue);
  const watcher = new ResizeObserver(() => (cue.hidden = box.scrollWidth <= box.clientWidth + 1));
  for (const part of [box, ...box.querySelectorAll("table")]) watcher.observe(part);
}

// Of two figures or two texts, rising or falling by `sign`. Blanks go last.
const inOrder = (a, b, sign) => Number.isNaN(a) - Number.isNaN(b) || sign * ((a > b) - (a < b));

// A heading with a button sorts by its column, unless its table takes the event and does so itself.
document.addEventListener("click", ({ target }) => {
  const heading = target.closest("th[data-sort]");
  if (!heading) return;
  const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  const table = heading.closest("table"), body = table.tBodies[0];
  for (const other of heading.parentElement.cells) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  table.closest(".scroll").scrollTop = 0;
  if (!table.dispatchEvent(new Event("sort", { cancelable: true }))) return;
  const numeric = heading.dataset.sort === "number";
  const keyed = [...body.rows].map((row) => {
    const text = row.cells[heading.cellIndex].textContent;
    const figure = parseFloat(text.replaceAll(",", "")) * (text.endsWith("×") ? 100 : 1);
    return [numeric ? figure : text, row];
  });
  keyed.sort(([a], [b]) => inOrder(a, b, sign));
  body.append(...keyed.map(([, row]) => row));
});
