// A live line chart.

import { useEffect, useRef } from "../vendor/hooks.js";
import uPlot from "../vendor/uplot.js";
import { html } from "./ui.js";

/** These read well on light and on dark. */
const COLOURS = ["#4c6ef5", "#12b886", "#f08c00"];
const AXIS = {
  stroke: "#868e96",
  grid: { stroke: "#868e9626", width: 1 },
  ticks: { show: false },
  font: "12px system-ui, sans-serif",
};
const HEIGHT = 170;
const SHORTEST_SECONDS = 60;

/** @param {{ labels: string[], data: uPlot.AlignedData, format: (value: number | null | undefined) => string }} props */
export function Chart({ labels, data, format }) {
  const [element, plot] = [
    useRef(/** @type {HTMLElement | null} */ (null)),
    useRef(/** @type {uPlot | null} */ (null)),
  ];
  useEffect(() => {
    const target = /** @type {HTMLElement} */ (element.current);
    /** @type {(label: string, index: number) => uPlot.Series} */
    const line = (label, index) => ({
      label,
      stroke: COLOURS[index],
      fill: `${COLOURS[index]}18`,
      width: 2,
      points: { show: false },
      value: (own, value, series, at) => format(at == null ? own.data[series].at(-1) : value),
    });
    /** @type {uPlot.Options} */
    const options = {
      width: target.clientWidth,
      height: HEIGHT,
      cursor: { y: false, drag: { x: false } },
      scales: {
        x: { range: (_, first, last) => [Math.min(first, last - SHORTEST_SECONDS), last] },
        y: { range: (_, __, most) => [0, Math.max(4, most * 1.15)] },
      },
      axes: [
        {
          ...AXIS,
          size: 28,
          space: 90,
          values: (_, times) => times.map((time) => new Date(time * 1000).toTimeString().slice(0, 8)),
        },
        { ...AXIS, size: 68, values: (_, values) => values.map(format) },
      ],
      series: [{ class: "time" }, ...labels.map(line)],
    };
    const chart = (plot.current = new uPlot(options, data, target));
    const observer = new ResizeObserver(() => chart.setSize({ width: target.clientWidth, height: HEIGHT }));
    observer.observe(target);
    return () => {
      observer.disconnect();
      chart.destroy();
    };
  }, []);
  useEffect(() => plot.current?.setData(data), [data]);
  return html`<div class="chart" ref=${element}></div>`;
}
