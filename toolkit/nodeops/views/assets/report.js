// Draws a report's figures. Outside JupyterLab nothing else would.
for (const place of document.querySelectorAll("[data-figure]")) {
  Plotly.newPlot(place, JSON.parse(place.dataset.figure));
}
