// The table of round trips. It filters and sorts them all, and lists a page of them at a time.
const tripsBox = document.getElementById("trips");
if (tripsBox) {
  const { trips, symbols, reasons } = traded, PAGE = 200;
  const table = tripsBox.querySelector("table"), body = table.tBodies[0], headings = [...table.rows[0].cells];
  const [name, from, to, more] = ["select", "[name=from]", "[name=to]", ".more"].map((key) => tripsBox.querySelector(key));
  const price = format({ minimumSignificantDigits: 6, maximumSignificantDigits: 6 }), costs = format(cents);
  const isOpen = (i) => !reasons[trips.reason[i]];
  const closedBy = (i) => (isOpen(i) ? "Still open" : reasons[trips.reason[i]].replace(/./, (letter) => letter.toUpperCase()));
  // By heading: a trip's value, by which it sorts, and how that is written.
  const columns = {
    Opened: [(i) => trips.opened[i], tradeDay],
    Symbol: [(i) => symbols[trips.symbol[i]], (text) => cut(text, 20)],
    Profit: [(i) => trips.profit[i], cash],
    Return: [(i) => trips.gain[i], percent],
    "Closed by": [closedBy, String],
    Side: [(i) => (trips.long[i] ? "Long" : "Short"), String],
    Size: [(i) => trips.size[i], amount],
    Entry: [(i) => trips.entry[i], (value) => (value < 1e5 ? price : amount)(value)],
    Exit: [(i) => trips.exit[i], (value) => (value < 1e5 ? price : amount)(value)],
    Costs: [(i) => trips.costs[i], costs],
    Bars: [(i) => trips.bars[i], amount],
    Closed: [(i) => (isOpen(i) ? Infinity : trips.closed[i]), (time) => (time < Infinity ? tradeDay(time) : "–")],
  };
  const shown = headings.map((heading) => columns[heading.textContent]);
  let found = [];

  function addPage() {
    for (const i of found.slice(body.rows.length, body.rows.length + PAGE)) {
      const row = addRow(body, shown.map(([value, write]) => write(value(i))));
      headings.forEach((heading, k) => (row.cells[k].className = heading.className));
      row.cells[shown.indexOf(columns.Profit)].className = trips.profit[i] > 0 ? "gain" : "loss";
      Object.assign(row, { tabIndex: 0 }).dataset.trip = i;
    }
    more.hidden = body.rows.length === found.length;
    more.textContent = `Show more (${amount(body.rows.length)} of ${amount(found.length)} are listed)`;
  }

  function list() {
    const first = from.value ? parse(from.value) : -Infinity, stop = to.value ? parse(to.value) + 86_400_000 : Infinity;
    const named = (i) => !name?.value || trips.symbol[i] === Number(name.value);
    found = span(0, trips.opened.length).filter((i) => named(i) && trips.closed[i] >= first && trips.opened[i] < stop);
    const sorted = table.querySelector("[aria-sort]"), [value] = columns[sorted.textContent];
    const sign = sorted.getAttribute("aria-sort") === "ascending" ? 1 : -1;
    found = found.map((i) => [value(i), i]).sort(([a], [b]) => inOrder(a, b, sign)).map(([, i]) => i);
    const open = found.filter(isOpen), closed = found.filter((i) => !isOpen(i));
    const profit = (own) => cash(own.reduce((sum, i) => sum + trips.profit[i], 0));
    tripsBox.querySelector(".found").textContent =
      `${count(closed.length, "closed trade")} made ${profit(closed)}` +
      (open.length ? `, and ${count(open.length, "open trade")} ${profit(open)} so far.` : ".");
    body.replaceChildren();
    addPage();
  }

  function choose(row) {
    body.querySelector("[aria-current]")?.removeAttribute("aria-current");
    row.setAttribute("aria-current", "true");
    showTrip(Number(row.dataset.trip));
  }

  list();
  tripsBox.addEventListener("input", list);
  table.addEventListener("sort", (event) => (event.preventDefault(), list()));
  more.addEventListener("click", addPage);
  body.addEventListener("click", ({ target }) => choose(target.closest("tr")));
  body.addEventListener("keydown", ({ key, target }) => key === "Enter" && choose(target));
}
