// Draws each chart from the JSON inside it. One in a closed <details> has no width yet, and waits.
const touch = matchMedia("(pointer: coarse)").matches;
const axis = { automargin: true, gridcolor: "#eceef2", zeroline: false, ticklabelstandoff: 4 };
const template = {
  layout: {
    font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: "#5a6170" },
    margin: { l: 8, r: 8, t: 8, b: 8 },
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
    showlegend: false,
    hovermode: "x unified",
    dragmode: touch ? false : "zoom", // a finger must still scroll the page
    xaxis: axis,
    yaxis: axis,
  },
};

function draw() {
  for (const source of document.querySelectorAll(".chart > script")) {
    const chart = source.parentElement;
    if (chart.closest("details:not([open])")) continue;
    const { data, layout } = JSON.parse(source.textContent);
    source.remove();
    Plotly.newPlot(chart, data, { ...layout, template }, { responsive: true, displayModeBar: false });
  }
}

document.addEventListener("toggle", draw, true);
draw();
