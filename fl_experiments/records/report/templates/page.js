"use strict";

// Plotly reads tags in any text, so a user's text gets its angle brackets escaped.
const plain = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

// A series is a line, and for some styles a band around it. `meta` is the number of its checkbox.
function traces(series, figure) {
  const meta = figure.labels.indexOf(series.label);
  const color = figure.colours[meta];
  const { x, y, std, style } = series;
  const spread = (at) => (std[at] ? " ± " + std[at].toPrecision(2) : "");
  const name = plain(series.label) + (style === "dotted" ? " (validation)" : "");
  const tickOf = new Map(figure.ticks);
  const place = (at) => (tickOf.size && style !== "level" ? " at " + (tickOf.get(x[at]) ?? x[at]) : "");
  const line = {
    x, y, meta,
    mode: style === "points" || x.length === 1 ? "lines+markers" : "lines",
    line: {
      color,
      width: style === "dotted" ? 1.2 : 2,
      dash: style === "dotted" ? "dot" : figure.dashes[meta],
      shape: style === "steps" ? "hv" : "linear",
    },
    error_y: { array: std, visible: style === "points", thickness: 1, width: 3, color },
    hovertext: y.map((value, at) => value.toPrecision(4) + spread(at) + "  " + name + place(at)),
    hoverinfo: tickOf.size ? "text" : "x+text",
  };
  if (style === "points" || !std.some(Boolean)) return [line];
  // A log axis has no place for a band's edge below 0.
  const low = y.map((value, at) => Math.max(value - std[at], figure.log_y ? value / 10 : -Infinity));
  const band = {
    x: [...x, ...[...x].reverse()],
    y: [...y.map((value, at) => value + std[at]), ...low.reverse()],
    meta, mode: "none", fill: "toself", fillcolor: color + "22", hoverinfo: "skip",
  };
  return [band, line];
}

function layout(figure) {
  const axis = (label, log) => ({
    title: { text: plain(label), standoff: 10 },
    type: log ? "log" : "linear",
    minorloglabels: "complete",
    gridcolor: "#eceef2",
    zeroline: false,
    automargin: true,
  });
  const given = new Map(figure.ticks);
  const ticks = given.size ? { tickvals: [...given.keys()], ticktext: [...given.values()] } : {};
  return {
    xaxis: { ...axis(figure.x_label, figure.log_x), ...ticks },
    yaxis: axis(figure.y_label, figure.log_y),
    margin: { l: 60, r: 10, t: 24, b: 42 },
    font: { family: "system-ui, sans-serif", size: 12, color: "#222b38" },
    hovermode: figure.ticks.length ? "closest" : "x unified",
    showlegend: false,
    uirevision: "kept", // Hiding a curve leaves the zoom as it is.
  };
}

// Only buttons that work without a network.
const options = { responsive: true, displaylogo: false, modeBarButtons: [["zoom2d", "pan2d", "resetScale2d", "toImage"]] };

function draw(element, figure) {
  const boxes = element.querySelectorAll(".legend input");
  element.querySelectorAll(".plot").forEach((plot, number) => {
    const data = figure.panels[number].flatMap((series) => traces(series, figure));
    Plotly.react(plot, data.map((trace) => ({ ...trace, visible: boxes[trace.meta].checked })), layout(figure), options);
  });
}

// One figure at a time, so that the page answers while the later ones are drawn.
JSON.parse(document.getElementById("plots").textContent).forEach((figure, number) => {
  const element = document.querySelectorAll("figure")[number];
  element.querySelector(".legend").addEventListener("change", () => draw(element, figure));
  setTimeout(() => draw(element, figure));
});
