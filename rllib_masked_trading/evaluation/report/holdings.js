// A book's holdings: a chart of when each name was held, and a table of any one close.
const holdingsBox = document.getElementById("holdings");
if (holdingsBox) {
  const { time, names, edges, step, units, unit, rows, colours } = await dataOf(holdingsBox);
  const CELLS = 2500, CLOSES = 250, day = clock(time), last = time.length - 1;
  const weight = (i) => (units[i] - Math.sign(units[i]) / 2) * unit;
  const input = holdingsBox.querySelector("input"), chart = holdingsBox.querySelector(".chart");
  // Where the cell of a close begins: halfway from the close before.
  const gap = last ? time[1] - time[0] : 1000;
  const edge = (k) => ((time[k - 1] ?? time[0] - gap) + (time[k] ?? time[last] + gap)) / 2;
  let picked = last;

  // Each name's held closes in view, joined into cells while `joins` says so. None if over `most`.
  function cells(shown, joins, most = CELLS) {
    const found = [];
    for (const [row, { start, stop }] of shown.entries()) {
      for (let i = start, cell; i < stop; i++) {
        if (!cell || !joins(cell, i)) found.push((cell = { row, first: step[i], sum: 0, closes: 0 }));
        if (found.length > most) return null;
        cell.last = step[i];
        cell.sum += weight(i);
        cell.closes++;
      }
    }
    return found;
  }

  function describe({ first, last, sum, closes }, name) {
    const [from, to] = [first, last].map((k) => day(time[k])), all = last - first + 1;
    if (all === 1) return `<b>${name}</b><br>${from}: ${percent(sum)}`;
    const held = closes < all ? `${amount(closes)} of ${count(all, "close")}` : count(all, "close");
    return `<b>${name}</b>, held at ${held}<br>${from} to ${to}<br>Mean weight while held: ${percent(sum / closes)}`;
  }

  function draw(from, to) {
    const [first, stop] = within(time, from, to);
    const held = names
      .map((name, k) => {
        const [start, end] = within(step, first, stop - 1, edges[k], edges[k + 1]);
        return { name, start, stop: end };
      })
      .filter(({ start, stop }) => start < stop);
    const size = ({ start, stop }) => units.subarray(start, stop).reduce((sum, own) => sum + Math.abs(own), 0);
    const most = new Set(held.map((own) => [size(own), own]).sort(([a], [b]) => b - a).slice(0, rows).map(([, own]) => own));
    const shown = held.filter((own) => most.has(own));
    const stretch = (k) => Math.floor(((k - first) * CELLS) / shown.length / (stop - first));
    const [found, note] = [
      [() => false, "Each cell is one close.", stop - first > CLOSES ? 0 : CELLS],
      [(cell, i) => step[i] === cell.last + 1 && cell.sum * units[i] > 0, "Each band is one unbroken holding, shaded by its mean weight; zoom in to see each close."],
      [(cell, i) => stretch(step[i]) === stretch(cell.first), "The chart is thinned: each band sums up several closes, at which the name was not always held; zoom in to see each close.", Infinity],
    ].reduce((made, [joins, note, most]) => (made[0] ? made : [cells(shown, joins, most), note]), []);
    const strongest = Math.max(0, ...found.map((cell) => Math.abs(cell.sum) / cell.closes));
    const bands = {
      type: "bar",
      orientation: "h",
      y: found.map((cell) => cell.row), // numbers, as Plotly would take a name such as 2330 for one
      base: found.map((cell) => stamp(edge(cell.first))),
      x: found.map((cell) => edge(cell.last + 1) - edge(cell.first)),
      width: 0.8,
      hovertext: found.map((cell) => describe(cell, plain(cut(shown[cell.row].name, 30)))),
      hoverinfo: "text",
      marker: {
        color: found.map((cell) => (cell.sum > 0 ? colours.blue : colours.red)),
        opacity: found.map((cell) => 0.15 + (0.85 * Math.abs(cell.sum)) / cell.closes / strongest),
      },
    };
    const at = stamp(time[picked]), ticktext = shown.map(({ name }) => plain(cut(name, 14)));
    const layout = {
      height: Math.max(15 * Math.min(names.length, rows) + 50, 160),
      hovermode: "closest",
      barmode: "overlay",
      shapes: [{ type: "line", x0: at, x1: at, yref: "paper", y0: 0, y1: 1, line: { color: colours.amber, width: 2 } }],
      yaxis: { tickvals: span(0, shown.length), ticktext, range: [Math.max(shown.length, 1) - 0.5, -0.5], showgrid: false },
    };
    const dates = first < stop ? `Showing ${day(time[first])} to ${day(time[stop - 1])}.` : "No close lies in these dates.";
    const left = held.length > rows && `These are the ${rows} largest of the ${amount(held.length)} names held then.`;
    return { traces: [bands], layout, notes: [dates, found.length && `${note} The strongest colour is a weight of ${percent(strongest).slice(1)}.`, left] };
  }

  function list(asked = time[picked]) {
    const held = names.flatMap((name, k) => {
      const [i, stop] = within(step, picked, picked, edges[k], edges[k + 1]);
      return i < stop ? [[name, weight(i)]] : [];
    });
    const total = (of) => percent(held.reduce((sum, [, own]) => sum + of(own), 0));
    const sums = held.length ? `${count(held.length, "name")}: ${total(Math.abs).slice(1)} of equity gross, and ${total(Number)} net` : "nothing";
    const other = asked === time[picked] ? "" : `There is no bar at ${day(asked)}. `;
    holdingsBox.querySelector(".held").textContent = `${other}At the close of ${day(time[picked])} the book held ${sums}.`;
    const body = holdingsBox.querySelector("tbody");
    body.replaceChildren();
    for (const [name, own] of held.sort(([, a], [, b]) => b - a)) addRow(body, [name, percent(own)]);
  }

  // Typing leaves the field alone, and takes the last close up to its date.
  function pick(close, asked) {
    picked = Math.min(Math.max(close, 0), last);
    if (asked === undefined) input.value = day(time[picked]).replace(" ", "T");
    list(asked);
    Plotly.relayout(chart, { "shapes[0].x0": stamp(time[picked]), "shapes[0].x1": stamp(time[picked]) });
  }

  timeline(holdingsBox, () => [edge(0), edge(last + 1)], draw);
  input.type = day(0).length > 10 ? "datetime-local" : "date";
  if (day(0).length > 16) input.step = "any";
  [input.min, input.max] = [0, last].map((k) => day(time[k]).replace(" ", "T"));
  pick(last);
  input.addEventListener("input", () => {
    const asked = parse(input.value);
    if (input.value && !Number.isNaN(asked)) pick(after(time, asked) - 1, asked);
  });
  holdingsBox.addEventListener("click", ({ target, clientX }) => {
    if (target.dataset.step) pick(picked + Number(target.dataset.step));
    if (!target.matches(".nsewdrag")) return;
    const area = target.getBoundingClientRect(), [from, to] = chart.layout.xaxis.range.map(parse);
    const at = from + ((to - from) * (clientX - area.x)) / area.width, next = after(time, at);
    pick(next - (at < edge(next)));
  });
}
