// The chart of one symbol's price, fills and position, drawn again for each range of dates.
(() => {
  const section = document.getElementById("trades");
  const chart = section.querySelector(".chart");
  const caption = section.querySelector(".caption");
  const picker = section.querySelector("select");
  const source = JSON.parse(section.querySelector("script").textContent);
  const { edges, levels, reasons, colours, folds } = source;
  const POINTS = 2000, STEPS = 1500, STRETCHES = 400, MARKERS = 400;
  const SKIPS_BARS = 1, SKIPS_FILLS = 2;

  function unpack(columns) {
    const kinds = { f8: Float64Array, f4: Float32Array, u4: Uint32Array, u1: Uint8Array };
    const entries = Object.entries(columns).map(([name, [kind, text]]) => {
      const bytes = Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0));
      return [name, new kinds[kind](bytes.buffer)];
    });
    return Object.fromEntries(entries);
  }
  const rows = unpack(source.rows), fills = unpack(source.fills);

  // Times go to Plotly as text: it would shift numbers to the reader's time zone.
  const stamp = (time) => new Date(time).toISOString().slice(0, 23).replace("T", " ");
  const day = (time) => stamp(time).slice(0, source.timeWidth);
  const parse = (value) => {
    if (typeof value === "number") return value;
    const text = value.replace(" ", "T").slice(0, 23);
    return Date.parse(`${text}${"0000-01-01T00:00:00.000".slice(text.length)}Z`);
  };
  const digits = { maximumSignificantDigits: 6, maximumFractionDigits: 0 };
  const amount = new Intl.NumberFormat("en-US", { ...digits, roundingPriority: "morePrecision" }).format;
  const signed = { signDisplay: "exceptZero", minimumFractionDigits: 2, maximumFractionDigits: 2 };
  const cash = new Intl.NumberFormat("en-US", signed).format;
  const percent = new Intl.NumberFormat("en-US", { ...signed, style: "percent" }).format;
  const span = (start, stop) => Array.from({ length: Math.max(stop - start, 0) }, (_, i) => start + i);

  // The first index from `low` up to `high` whose value is over `value`.
  function after(values, value, low = 0, high = values.length) {
    while (low < high) {
      const middle = (low + high) >> 1;
      if (values[middle] > value) high = middle;
      else low = middle + 1;
    }
    return low;
  }

  function price(start, stop) {
    let shown = span(start, stop);
    if (shown.length > POINTS) {
      const width = Math.ceil((2 * shown.length) / POINTS), kept = new Set([start, stop - 1]);
      for (let first = start; first < stop; first += width) {
        const stretch = span(first, Math.min(first + width, stop));
        kept.add(stretch.reduce((a, b) => (rows.close[b] < rows.close[a] ? b : a)));
        kept.add(stretch.reduce((a, b) => (rows.close[b] > rows.close[a] ? b : a)));
      }
      shown = [...kept].sort((a, b) => a - b);
    }
    const points = { x: shown.map((i) => stamp(rows.time[i])), y: shown.map((i) => rows.close[i]) };
    return { ...points, name: "Close", mode: "lines", hoverinfo: "skip", line: { color: colours.grey, width: 1.3 } };
  }

  // Steps with the lowest and highest level until the next one, joined while `joins` says so.
  function joined(steps, joins) {
    const result = [];
    for (const step of steps) {
      const last = result.at(-1);
      if (last && joins(last, step)) {
        last.low = Math.min(last.low, step.low);
        last.high = Math.max(last.high, step.high);
      } else result.push({ ...step });
    }
    return result;
  }

  function position(start, stop, end) {
    let steps = span(start, stop).map((i) => ({ time: rows.time[i], low: rows.low[i], high: rows.high[i] }));
    steps = joined(steps, (a, b) => a.low === b.low && a.high === b.high);
    const crowded = steps.length > STEPS;
    if (crowded) steps = joined(steps, (a, b) => b.time - a.time < (end - rows.time[start]) / STRETCHES);
    const summary = steps.some((step) => step.low !== step.high);
    steps.push({ ...steps.at(-1), time: end });
    const trace = (side, more) => ({
      x: steps.map((step) => stamp(step.time)),
      y: steps.map((step) => levels[step[side]]),
      yaxis: "y2",
      mode: "lines",
      line: { color: colours.blue, shape: "hv", width: 1, simplify: false },
      fillcolor: colours.pale,
      ...more,
    });
    if (!summary) {
      const hovertemplate = "Position from %{x}: %{y:.1~%} of equity<extra></extra>";
      return { traces: [trace("low", { name: "Position", fill: "tozeroy", hovertemplate })] };
    }
    const band = { name: "Range of positions (summary)", legendgroup: "band", hoverinfo: "skip" };
    const note = "The position is a summary here: the band runs from the lowest to the highest held in each stretch.";
    return {
      traces: [trace("low", { ...band, showlegend: false }), trace("high", { ...band, fill: "tonexty" })],
      note: `${note} ${crowded ? "Zoom in, or choose a round trip," : "Choose a round trip"} for what was held.`,
    };
  }

  function describe(i) {
    const quantity = fills.quantity[i], held = fills.position[i];
    const outcome = `${cash(fills.profit[i])} (${percent(fills.gain[i])})`;
    const rule = reasons[fills.closedBy[i]];
    let story = [`Profit of its round trip: ${outcome}`, `Later closed by ${rule}`];
    if (fills.ends[i]) story = [`Profit: ${outcome}`, `Closed by ${rule}`];
    else if (Number.isNaN(fills.profit[i])) story = ["Still open at the end"];
    if (!fills.ends[i] && fills.reason[i]) story.unshift(`Cut by ${reasons[fills.reason[i]]}`);
    return [
      `<b>${quantity > 0 ? "Buy" : "Sell"} ${amount(Math.abs(quantity))} at ${amount(fills.price[i])}</b>`,
      day(rows.time[fills.row[i]]),
      ...story,
      `Position after: ${held ? `${held > 0 ? "long" : "short"} ${amount(Math.abs(held))}` : "flat"}`,
    ].join("<br>");
  }

  function markers(start, stop) {
    let shown = span(after(fills.row, start - 1), after(fills.row, stop - 1)), note;
    if (shown.length > MARKERS) {
      const weight = (i) => (fills.ends[i] ? 2 : 1) * Math.abs(fills.profit[i] || 0);
      shown = shown.sort((a, b) => weight(b) - weight(a)).slice(0, MARKERS).sort((a, b) => a - b);
      note = `Only the ${MARKERS} fills of the largest profits and losses are marked; zoom in for more.`;
    }
    const kinds = [
      ["Buy", "triangle-up", colours.green, (i) => !fills.reason[i] && fills.quantity[i] > 0],
      ["Sell", "triangle-down", colours.red, (i) => !fills.reason[i] && fills.quantity[i] < 0],
      ["Exit by a rule", "x", colours.amber, (i) => fills.reason[i]],
    ];
    const size = shown.length < 30 ? 11 : shown.length < chart.clientWidth / 6 ? 8 : 5;
    const traces = kinds.map(([name, symbol, color, belongs]) => {
      const own = shown.filter(belongs);
      const x = own.map((i) => stamp(rows.time[fills.row[i]])), y = own.map((i) => fills.price[i]);
      const hover = { text: own.map(describe), hoverinfo: "text" };
      return { x, y, ...hover, name, mode: "markers", marker: { symbol, color, size } };
    });
    return { traces, note };
  }

  let symbol = source.first, range = null, chosen = null; // the range of dates, and the table's row

  function limits() {
    const first = rows.time[edges[symbol]], last = rows.time[edges[symbol + 1] - 1];
    const room = (last - first) / 100 || 1000; // for the markers at the ends
    return [first - room, last + room];
  }

  function show() {
    const [from, to] = range ?? limits(), low = edges[symbol], high = edges[symbol + 1];
    const start = Math.max(after(rows.time, from, low, high) - 1, low);
    const stop = Math.max(after(rows.time, to, low, high), start + 1);
    const end = Math.max(Math.min(to, rows.time[high - 1]), rows.time[start]);
    const held = position(start, stop, end), marked = markers(start, stop);
    const skips = rows.skips.subarray(start, stop).reduce((a, b) => a | b);
    const notes = [held.note, marked.note];
    if (skips & SKIPS_BARS) notes.push("The price skips bars here; steps.parquet has them all.");
    if (skips & SKIPS_FILLS) notes.push("Some fills here are only in trades.parquet.");
    const dates = [Math.max(from, rows.time[low]), end].map(day).join(" to ");
    caption.textContent = [`Showing ${dates}.`, ...notes].filter(Boolean).join(" ");

    const shapes = [...(folds.shapes ?? [])];
    if (chosen) {
      const [, , opened, closed] = trip(chosen);
      const [x0, x1] = [opened, closed].map((i) => stamp(rows.time[i]));
      const look = { fillcolor: colours.wash, line: { color: colours.pale, width: 1 }, layer: "below" };
      shapes.push({ type: "rect", x0, x1, yref: "paper", y0: 0, y1: 1, ...look });
    }
    const room = (Math.max(levels.at(-1), 0) - Math.min(levels[0], 0)) / 20 || 1;
    const traces = [price(start, Math.min(stop + 1, high)), ...marked.traces, ...held.traces];
    plot(chart, traces, {
      height: 420,
      showlegend: true,
      hovermode: "closest",
      legend: { traceorder: "normal" },
      shapes,
      annotations: folds.annotations,
      xaxis: { anchor: "y2", type: "date", range: [stamp(from), stamp(to)] },
      yaxis: { domain: [0.3, 1], fixedrange: true, title: { text: "Price" } },
      yaxis2: {
        domain: [0, 0.22],
        fixedrange: true,
        range: [Math.min(levels[0], 0) - room, Math.max(levels.at(-1), 0) + room],
        tickformat: ".0%",
        title: { text: "Position" },
      },
    });
  }

  const trip = (row) => row.dataset.trip.split(",").map(Number); // its symbol, then four of `rows`

  function choose(row) {
    chosen?.removeAttribute("aria-current");
    chosen = row;
    range = null;
    if (row) {
      const [owner, start, , , end] = trip(row);
      const room = (rows.time[end] - rows.time[start]) / 50; // only where the bars end
      row.setAttribute("aria-current", "true");
      symbol = owner;
      range = [rows.time[start] - room * (start === edges[owner]), rows.time[end] + room * (end === edges[owner + 1] - 1)];
      chart.scrollIntoView({ block: "nearest" });
    }
    if (picker) picker.value = symbol;
    show();
  }

  function zoom(times) {
    const [first, last] = limits(), [from, to] = range ?? limits();
    const width = Math.min(Math.max((to - from) * times, 10), last - first);
    const start = Math.min(Math.max((from + to - width) / 2, first), last - width);
    range = [start, start + width];
    show();
  }

  choose(null);
  chart.on("plotly_relayout", (change) => {
    if (!Object.keys(change).some((key) => key.startsWith("xaxis."))) return;
    range = change["xaxis.autorange"] ? null : chart.layout.xaxis.range.map(parse);
    show();
  });
  picker?.addEventListener("change", () => {
    symbol = Number(picker.value);
    choose(null);
  });
  section.addEventListener("click", ({ target }) => {
    const row = target.closest("tr[data-trip]"), times = target.dataset.zoom;
    if (row || times === "all") choose(row);
    else if (times) zoom(Number(times));
  });
  section.addEventListener("keydown", ({ key, target }) => {
    if (key === "Enter" && target.dataset.trip) choose(target);
  });
})();
