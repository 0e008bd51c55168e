"use strict";

function sortByColumn(header) {
  const body = header.closest("table").tBodies[0];
  const sign = header.ariaSort === "ascending" ? -1 : 1;
  for (const other of header.parentNode.children) other.ariaSort = null;
  header.ariaSort = sign > 0 ? "ascending" : "descending";
  const isNumeric = header.matches(".number, .rank");
  const compareRows = (...rows) => {
    const [first, second] = rows.map((row) => row.cells[header.cellIndex]);
    if (!isNumeric) return sign * first.textContent.localeCompare(second.textContent);
    const [x, y] = [first, second].map((cell) => parseFloat(cell.dataset.value));
    // Cells without a number stay at the bottom in both directions.
    return isNaN(x) || isNaN(y) ? isNaN(x) - isNaN(y) : sign * (x - y);
  };
  body.append(...[...body.rows].sort(compareRows));
}

for (const button of document.querySelectorAll(".sortable thead button")) {
  button.addEventListener("click", () => sortByColumn(button.parentNode));
}
