// Draws each chart from the JSON inside it, and keeps it as wide as its box.
// The charts have no colour for text or background: the style sheet gives those.
const touch = matchMedia("(pointer: coarse)").matches;
const font = { family: getComputedStyle(document.body).fontFamily, size: 12 };
const gridcolor = "rgba(125,133,148,0.2)";
const axis = { automargin: true, gridcolor, zeroline: false, ticklabelstandoff: 4, title: { font, standoff: 10 } };
const template = {
  layout: {
    font,
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    margin: { l: 8, r: 8, t: 8, b: 8 },
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
    showlegend: false,
    hovermode: "x unified",
    hoverlabel: { bgcolor: "#262b36", bordercolor: "#7d8594", font: { ...font, color: "#fff" }, align: "left", namelength: -1 },
    dragmode: touch ? false : "zoom", // a finger must still scroll the page
    xaxis: { ...axis, spikecolor: "#7d8594", spikethickness: -2 },
    yaxis: axis,
  },
};

function plot(chart, data, layout) {
  // A tap also comes as a click of the mouse, and Plotly would take the two for a double click.
  // So it would two dates that are picked quickly.
  const resets = !touch && !chart.closest("#holdings");
  const config = { displayModeBar: false, doubleClick: resets && "autosize", showTips: false };
  Plotly.react(chart, data, { ...layout, template, width: chart.clientWidth }, config);
}

function fit() {
  for (const chart of document.querySelectorAll(".js-plotly-plot")) {
    const width = chart.clientWidth;
    if (width && width !== chart.layout.width) Plotly.relayout(chart, { width });
  }
}

for (const chart of document.querySelectorAll(".chart:has(> script)")) {
  const { data, layout } = await dataOf(chart);
  plot(chart, data, layout);
}
new ResizeObserver(() => requestAnimationFrame(fit)).observe(document.querySelector("main"));

// No script runs once a page is laid out for printing, so it takes the paper's width before that.
for (const event of ["beforeprint", "afterprint"]) {
  addEventListener(event, () => {
    document.documentElement.classList.toggle("paper", event === "beforeprint");
    fit();
  });
}
