// Draws the Report node's picture. Every string is set as textContent, so none is ever read as HTML.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

const TYPE = "HookParallelReport";
const COLOURS = ["#4c9be8", "#e8a33d", "#5cbf7a", "#c77ddb", "#e0696f", "#49c2c0"];
const STYLE = `
.hookparallel-report { box-sizing: border-box; height: 100%; min-height: 260px; overflow: auto; padding: 8px;
  font: 12px/1.4 sans-serif; color: var(--input-text, #ddd); background: var(--comfy-input-bg, #222); border-radius: 6px;
  overflow-wrap: anywhere; contain: inline-size; }
.hookparallel-report .verdict { font-size: 14px; font-weight: bold; margin-bottom: 6px; }
.hookparallel-report .warning, .hookparallel-report .stale { border-left: 3px solid #e8a33d; padding-left: 6px; margin-bottom: 6px; }
.hookparallel-report .stale { border-color: #e0696f; font-weight: bold; }
.hookparallel-report .device { margin-bottom: 8px; }
.hookparallel-report .label { display: flex; justify-content: space-between; gap: 8px; }
.hookparallel-report .bar { display: flex; height: 12px; margin-top: 2px; background: #8884; border-radius: 3px; overflow: hidden; }
.hookparallel-report .bar.busy { height: 5px; }
.hookparallel-report .swatch { display: inline-block; width: 9px; height: 9px; margin-right: 5px; border-radius: 2px; }`;

// Nodes are made anew by an undo and by a change of tab, and a run may end while another workflow is open. So the
// reports are kept here, by run. Each has its workflow's id, a picture for each node, and how far it has come.
const runs = new Map();
const MOST_RUNS = 200;
const views = new WeakMap();

function note(id, change) {
  const run = runs.get(id) ?? { pictures: new Map() };
  const { state } = run;
  change(run);
  if (run.state !== state) runs.delete(id); // the order is that of running, which need not be that of queueing
  runs.set(id, run);
  const begun = [...runs.keys()].filter((key) => runs.get(key).state);
  if (begun.length > MOST_RUNS) runs.delete(begun[0]);
  reportNodes().forEach(draw);
}

function reportOf(node) {
  const workflow = (node.graph?.rootGraph ?? node.graph)?.id;
  const own = [...runs.values()].filter((run) => run.state && workflow && run.workflow === workflow);
  const latest = own.findLast((run) => run.pictures.has(String(node.id)));
  const picture = latest?.pictures.get(String(node.id));
  if (own.at(-1) === latest) return { picture };
  return { picture, stale: `${own.at(-1).state}${picture ? " This report is from an earlier run." : ""}` };
}

function element(className, ...children) {
  const made = Object.assign(document.createElement("div"), { className });
  made.append(...children);
  return made;
}

function block(className, colour, part) {
  const made = element(className);
  made.style.background = colour;
  if (part) Object.assign(made.style, { width: `${100 * part}%`, minWidth: "2px" });
  return made;
}

function size(bytes) {
  const power = Math.max(0, Math.min(4, Math.floor(Math.log10(bytes) / 3)));
  return `${(bytes / 1000 ** power).toFixed(power ? 1 : 0)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

function deviceRow(device) {
  const held = device.held.reduce((sum, bytes) => sum + bytes, 0);
  const total = Math.max(device.total ?? 0, held);
  const parts = device.held.flatMap((bytes, index) => (bytes ? block("", COLOURS[index % COLOURS.length], bytes / total) : []));
  const isTimed = device.blocks && device.busy;
  const work = isTimed ? `busy ${Math.max(1, Math.round(100 * device.busy))}%` : device.blocks ? "computed" : "did not compute";
  const label = `${device.name}: ${size(held)}${device.total ? ` of ${size(device.total)}` : ""}`;
  const row = element("device", element("label", element("", label), element("", work)), element("bar", ...parts));
  if (isTimed) row.append(element("bar busy", block("", "currentColor", device.busy)));
  return row;
}

function modelRow(model, index) {
  const state = model.is_current ? `${model.mode}, ${model.calls} ${model.calls === 1 ? "call" : "calls"}` : "not used in this run";
  const since = model.is_current && !model.is_loaded ? "; unloaded since" : "";
  return element("model", block("swatch", COLOURS[index % COLOURS.length]), `${model.name}: ${state}${since}`);
}

function draw(node) {
  const view = views.get(node);
  const { picture, stale } = reportOf(node);
  view?.replaceChildren(...(stale ? [element("stale", stale)] : []));
  if (!picture) return view?.append("Run the workflow to see what each card holds and does.");
  view?.append(
    ...picture.warnings.map((warning) => element("warning", warning)),
    element("verdict", picture.verdict),
    ...picture.devices.map(deviceRow),
    ...picture.models.map(modelRow),
  );
}

function reportNodes() {
  const graphs = [app.graph, ...(app.graph.subgraphs?.values() ?? [])];
  return graphs.flatMap((graph) => graph.nodes).filter((node) => node.comfyClass === TYPE);
}

const STATES = {
  execution_start: "The workflow is running.",
  execution_error: "The last run failed.",
  execution_interrupted: "The last run was cancelled.",
  execution_success: "The last run did not reach this node.",
};

app.registerExtension({
  name: "hookparallel.report",
  setup() {
    document.head.append(Object.assign(document.createElement("style"), { textContent: STYLE }));
    for (const [event, state] of Object.entries(STATES)) {
      api.addEventListener(event, ({ detail }) => note(detail.prompt_id, (run) => (run.state = state)));
    }
    api.addEventListener("executed", ({ detail: { prompt_id, node, output } }) => {
      const inItsGraph = String(node).split(":").at(-1);
      if (output?.picture?.[0]?.verdict) note(prompt_id, (run) => run.pictures.set(inItsGraph, output.picture[0]));
    });
    const queue = api.queuePrompt;
    api.queuePrompt = async function (number, prompt, ...rest) {
      const reply = await queue.call(this, number, prompt, ...rest);
      note(reply.prompt_id, (run) => (run.workflow = prompt.workflow?.id));
      return reply;
    };
  },
  nodeCreated(node) {
    if (node.comfyClass !== TYPE) return;
    views.set(node, element("hookparallel-report"));
    const widget = node.addDOMWidget("report", "hookparallel-report", views.get(node), { getMinHeight: () => 280 });
    widget.serialize = widget.options.serialize = false;
    node.setSize([440, 360]);
    draw(node);
  },
  afterConfigureGraph() {
    for (const node of reportNodes()) {
      node.setSize([Math.max(node.size[0], 360), Math.max(node.size[1], 340)]);
      draw(node);
    }
  },
});
