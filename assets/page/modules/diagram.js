// Runs in the frame in which `preview.js` has a diagram drawn.

/**
 * Returns the diagram as SVG. Its labels are plain text, and the diagram itself cannot change that.
 * @param {string} library Mermaid's address.
 * @param {string} code
 */
async function draw(library, code) {
  const { default: mermaid } = await import(library);
  const locked = ["secure", "securityLevel", "htmlLabels", "maxTextSize", "maxEdges"];
  mermaid.initialize({ startOnLoad: false, securityLevel: "strict", htmlLabels: false, secure: locked });
  const { svg } = await mermaid.render("diagram", code);
  return svg;
}

Object.assign(window, { draw });
