// The chart of one symbol's price, fills and position.
const tradesBox = document.getElementById("trades");
const traded = await dataOf(tradesBox), tradeDay = clock(traded.rows.time);

// Shows a round trip by its index.
const showTrip = (() => {
  const { rows, fills, trips, symbols, edges, levels, reasons, colours, folds, margin } = traded;
  const chart = tradesBox.querySelector(".chart"), picker = tradesBox.querySelector(".timeline select");
  const STEPS = 1500, MARKERS = 400, SKIPS_BARS = 1, SKIPS_FILLS = 2;
  let symbol = traded.first, chosen = null;

  function price(start, stop) {
    const shown = outline(rows.close, start, stop);
    const points = { x: shown.map((i) => stamp(rows.time[i])), y: shown.map((i) => rows.close[i]) };
    const style = { name: "Close", mode: "lines", hoverinfo: "skip", line: { color: colours.grey, width: 1.3 } };
    const note = shown.length < stop - start && "The price is thinned to its highs and lows; zoom in to see each bar.";
    return { traces: [{ ...points, ...style }], note };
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

  function story(i) {
    const trip = fills.trip[i], ends = fills.ends[i];
    const cutBy = fills.reason[i] ? [`${ends ? "Closed" : "Cut"} by ${reasons[fills.reason[i]]}`] : [];
    if (trip < 0) return cutBy;
    const outcome = `${cash(trips.profit[trip])} (${percent(trips.gain[trip])})`, rule = reasons[trips.reason[trip]];
    if (ends) return [`Profit: ${outcome}`, `Closed by ${rule}`];
    if (!rule) return [...cutBy, `Profit so far: ${outcome}`, "Still open at the end"];
    return [...cutBy, `Profit of its round trip: ${outcome}`, `Later closed by ${rule}`];
  }

  function describe(i) {
    const quantity = fills.quantity[i], held = fills.position[i];
    return [
      `<b>${quantity > 0 ? "Buy" : "Sell"} ${amount(Math.abs(quantity))} at ${amount(fills.price[i])}</b>`,
      tradeDay(rows.time[fills.row[i]]),
      ...story(i),
      `Position after: ${held ? `${held > 0 ? "long" : "short"} ${amount(Math.abs(held))}` : "flat"}`,
    ].join("<br>");
  }

  function markers(start, stop) {
    let shown = span(after(fills.row, start - 1), after(fills.row, stop - 1)), note;
    if (shown.length > MARKERS) {
      const weight = (i) => (fills.ends[i] ? 2 : 1) * Math.abs(trips.profit[fills.trip[i]] ?? 0);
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

  function limits() {
    const first = rows.time[edges[symbol]], last = rows.time[edges[symbol + 1] - 1];
    const room = (last - first) / 100 || 1000; // for the markers at the ends
    return [first - room, last + room];
  }

  function draw(from, to) {
    const low = edges[symbol], high = edges[symbol + 1];
    const [first, last] = within(rows.time, from, to, low, high);
    const start = Math.max(after(rows.time, from, low, high) - 1, low), stop = Math.max(last, start + 1);
    const end = Math.max(Math.min(to, rows.time[high - 1]), rows.time[start]);
    const parts = [price(start, Math.min(stop + 1, high)), markers(first, last), position(start, stop, end)];
    const skips = rows.skips.subarray(start, stop).reduce((a, b) => a | b), name = cut(symbols[symbol], 40);
    const none = skips & SKIPS_BARS ? `Showing ${name}.` : `${name} has no bar in these dates.`;
    const notes = [
      first < last ? `Showing ${name}, ${tradeDay(rows.time[first])} to ${tradeDay(rows.time[last - 1])}.` : none,
      ...parts.map((part) => part.note),
      skips & SKIPS_BARS && "The page lacks some bars of these dates; steps.parquet has them all.",
      skips & SKIPS_FILLS && "Some fills here are only in trades.parquet.",
    ];
    const shapes = structuredClone(folds.shapes ?? []);
    if (chosen !== null && trips.symbol[chosen] === symbol) {
      const look = { fillcolor: colours.wash, line: { color: colours.pale, width: 1 }, layer: "below" };
      shapes.push({ type: "rect", x0: stamp(trips.opened[chosen]), x1: stamp(trips.closed[chosen]), yref: "paper", y0: 0, y1: 1, ...look });
    }
    const room = (Math.max(levels.at(-1), 0) - Math.min(levels[0], 0)) / 20 || 1;
    const layout = {
      height: 420,
      showlegend: true,
      hovermode: "closest",
      legend: { traceorder: "normal", title: { text: `<b>${plain(name)}</b>`, side: "top" } },
      shapes,
      annotations: structuredClone(folds.annotations),
      xaxis: { anchor: "y2" },
      yaxis: { domain: [0.3, 1], title: { text: "Price" } },
      yaxis2: {
        domain: [0, 0.22],
        fixedrange: true,
        range: [Math.min(levels[0], 0) - room, Math.max(levels.at(-1), 0) + room],
        tickformat: ".0%",
        title: { text: "Position" },
      },
    };
    if (picker) picker.value = symbol;
    return { traces: parts.flatMap((part) => part.traces), layout, notes };
  }

  const show = timeline(tradesBox.querySelector(".timeline"), limits, draw);
  picker?.addEventListener("change", () => {
    symbol = Number(picker.value);
    show();
  });

  return (trip) => {
    [chosen, symbol] = [trip, trips.symbol[trip]];
    const low = edges[symbol], high = edges[symbol + 1];
    const [opened, closed] = within(rows.time, trips.opened[trip], trips.closed[trip], low, high);
    const start = Math.max(opened - margin, low), end = Math.min(closed - 1 + margin, high - 1);
    const room = (rows.time[end] - rows.time[start]) / 50; // only where the bars end
    show([rows.time[start] - room * (start === low), rows.time[end] + room * (end === high - 1)]);
    chart.scrollIntoView({ block: "nearest" });
  };
})();
