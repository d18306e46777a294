// Shows the report node's text on the node. It is set as a text area's value, so it is never read as HTML.
import { app } from "../../scripts/app.js";

app.registerExtension({
  name: "hookparallel.report",
  nodeCreated(node) {
    if (node.comfyClass !== "HookParallelReport") return;
    const area = Object.assign(document.createElement("textarea"), { readOnly: true, wrap: "off" });
    area.style.fontFamily = "monospace";
    node.addDOMWidget("report", "text", area, { serialize: false });
    const earlier = node.onExecuted;
    node.onExecuted = function (output) {
      earlier?.call(this, output);
      area.value = output.text.join("\n");
    };
  },
});
