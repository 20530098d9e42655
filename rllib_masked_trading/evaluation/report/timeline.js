// Charts over time, which are drawn again for each range of dates, and say what they leave out.
const STRETCHES = 500; // into which a line is cut where it has over four times as many bars

// Times go to Plotly as text: it would shift numbers to the reader's time zone.
const stamp = (time) => new Date(time).toISOString().slice(0, 23).replace("T", " ");
const parse = (value) => {
  if (typeof value === "number") return value;
  const text = value.replace(" ", "T").slice(0, 23);
  return Date.parse(`${text}${"0000-01-01T00:00:00.000".slice(text.length)}Z`);
};
// Writes a time as far as is needed to tell these apart: to the day, the minute or the second.
function clock(times) {
  const units = [[10, 86_400_000], [16, 60_000], [19, 1000], [23, 0]];
  const [width] = units.find(([, unit]) => !unit || times.every((time) => time % unit === 0));
  return (time) => stamp(time).slice(0, width);
}
const format = (options) => new Intl.NumberFormat("en-US", options).format;
const cents = { minimumFractionDigits: 2, maximumFractionDigits: 2 };
const amount = format({ maximumSignificantDigits: 6, maximumFractionDigits: 0, roundingPriority: "morePrecision" });
const cash = format({ ...cents, signDisplay: "exceptZero" });
const percent = format({ ...cents, signDisplay: "exceptZero", style: "percent" });
const count = (number, noun) => `${amount(number)} ${noun}${number === 1 ? "" : "s"}`;
const span = (start, stop) => Array.from({ length: Math.max(stop - start, 0) }, (_, i) => start + i);
const cut = (text, letters) => (text.length > letters ? `${text.slice(0, letters - 1)}…` : text);
const plain = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;"); // Plotly reads tags

function addRow(body, texts) {
  const row = body.insertRow();
  texts.forEach((text, i) => (row.appendChild(document.createElement(i ? "td" : "th")).textContent = text));
  return row;
}

// The first index from `low` up to `high` whose value is over `value`.
function after(values, value, low = 0, high = values.length) {
  while (low < high) {
    const middle = (low + high) >> 1;
    if (values[middle] > value) high = middle;
    else low = middle + 1;
  }
  return low;
}

// The indices of the times from `from` to `to`, as a start and a stop.
const within = (times, from, to, ...ends) => [after(times, from - 0.01, ...ends), after(times, to, ...ends)];

// The indices from `start` up to `stop`, or else the ends and each stretch's lowest and highest.
function outline(values, start, stop) {
  if (stop - start <= 4 * STRETCHES) return span(start, stop);
  const width = Math.ceil((stop - start) / STRETCHES), kept = new Set([start, stop - 1]);
  for (let first = start; first < stop; first += width) {
    const stretch = span(first, Math.min(first + width, stop));
    kept.add(stretch.reduce((a, b) => (values[b] < values[a] ? b : a)));
    kept.add(stretch.reduce((a, b) => (values[b] > values[a] ? b : a)));
  }
  return [...kept].sort((a, b) => a - b);
}

// The chart, buttons and caption of `box`. `limits` gives the first and the last time that there is.
// `draw(from, to, zoomed)` gives the traces, the layout and the caption's sentences.
function timeline(box, limits, draw) {
  const chart = box.querySelector(".chart");
  let range = null;

  function show(dates = range) {
    range = dates;
    const [from, to] = range ?? limits(), { traces, layout, notes } = draw(from, to, Boolean(range));
    box.querySelector(".caption").textContent = notes.filter(Boolean).join(" ");
    const xaxis = { ...layout.xaxis, type: "date", range: [stamp(from), stamp(to > from ? to : from + 1000)] };
    const legend = { ...layout.legend, uirevision: "kept" }; // a line that was hidden stays so
    plot(chart, traces, { ...layout, xaxis, legend, yaxis: { ...layout.yaxis, fixedrange: true } });
  }

  function move(times, shift) {
    const [first, last] = limits(), [from, to] = range ?? limits();
    const width = Math.max((to - from) * times, 10);
    const start = Math.min(Math.max((from + to - width) / 2 + shift * width, first), last - width);
    show(width < last - first ? [start, start + width] : null);
  }

  show();
  chart.on("plotly_relayout", (change) => {
    if (!Object.keys(change).some((key) => key.startsWith("xaxis."))) return;
    show(change["xaxis.autorange"] ? null : chart.layout.xaxis.range.map(parse));
  });
  box.addEventListener("click", ({ target: { dataset } }) => {
    if (dataset.zoom) move(Number(dataset.zoom), Number(dataset.shift ?? 0));
  });
  return show;
}

for (const box of document.querySelectorAll(".timeline:has(> script)")) {
  const { data, layout } = await dataOf(box), day = clock(data.at(-1).x);
  const limits = () => [Math.min(...data.map(({ x }) => x[0])), Math.max(...data.map(({ x }) => x.at(-1)))];
  timeline(box, limits, (from, to, zoomed) => {
    const views = data.map(({ x, y }) => {
      const [first, last] = within(x, from, to), ends = [Math.max(first - 1, 0), Math.min(last + 1, x.length)];
      return { first, last, ends, kept: outline(y, ...ends) };
    });
    // Lines that share a label share their points, so that its figures are all of one bar.
    const labelled = (k) => data[k].hoverinfo !== "skip";
    const times = new Set(views.flatMap(({ kept }, k) => (labelled(k) ? kept.map((i) => data[k].x[i]) : [])));
    let thinned = false;
    const traces = data.map(({ x, y, partial, line, ...style }, k) => {
      const every = span(...views[k].ends), shown = labelled(k) ? every.filter((i) => times.has(x[i])) : views[k].kept;
      thinned ||= shown.length < every.length;
      if (partial || shown.length < every.length) line = { ...line, shape: "linear" }; // steps would mislead
      return { ...style, line, x: shown.map((i) => stamp(x[i])), y: shown.map((i) => y[i]) };
    });
    const inside = data.flatMap(({ x }, k) => (views[k].first < views[k].last ? [x[views[k].first], x[views[k].last - 1]] : []));
    const partial = [...new Set(data.filter((trace) => trace.partial).map((trace) => trace.name))];
    const notes = [
      inside.length ? `Showing ${day(Math.min(...inside))} to ${day(Math.max(...inside))}.` : "No bar lies in these dates.",
      thinned && "The lines are thinned to their highs and lows; zoom in to see each bar.",
      partial.length && `The page holds only the highs and lows of: ${cut(partial.join("; "), 200)}.`,
    ];
    const xaxis = { ...layout.xaxis, hoverformat: "%Y-%m-%d %H:%M:%S".slice(0, { 10: 8, 16: 14 }[day(0).length]) };
    const own = structuredClone({ ...layout, xaxis }); // Plotly writes its ranges into it
    if (zoomed) delete own.yaxis.range;
    return { traces, layout: own, notes };
  });
}
