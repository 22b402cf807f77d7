import { useGet } from "../lib/data.js";
import { Card, Heading, Problem, html, tag } from "../lib/ui.js";
import { useState } from "../vendor/hooks.js";

const MAX_DEPTH = 6;

/** A schema as an outline in the manner of TypeScript. @param {OpenApi} api @param {Schema | undefined} schema @returns {string} */
function outline(api, schema, depth = 0) {
  if (!schema || depth > MAX_DEPTH) return "any";
  const [inner, indent] = [(/** @type {Schema} */ part) => outline(api, part, depth), "  ".repeat(depth)];
  if (schema.$ref) return inner(api.components.schemas[schema.$ref.split("/").at(-1) ?? ""]);
  if (schema.oneOf) return schema.oneOf.map(inner).join(" | ");
  if (schema.anyOf) return `(${schema.anyOf.map(inner).join(" | ")})`;
  if (schema.allOf) return schema.allOf.map(inner).join(" & ");
  if (schema.enum) return schema.enum.map((word) => `"${word}"`).join(" | ");
  if (schema.items) return `[${inner(schema.items)}]`;
  if (!schema.properties) return [schema.type ?? "any"].flat().join(" | ");
  const note = (/** @type {Schema} */ field) =>
    field.description ? `${indent}  // ${field.description.replaceAll("\n", " ")}\n` : "";
  const fields = Object.entries(schema.properties).map(
    ([name, field]) => `${note(field)}${indent}  ${name}: ${outline(api, field, depth + 1)}\n`,
  );
  return `{\n${fields.join("")}${indent}}`;
}

/** @param {{ api: OpenApi, method: string, path: string, operation: Operation }} props */
function Route({ api, method, path, operation }) {
  const [isOpen, setOpen] = useState(false);
  /** @type {(title: string, part?: Content) => Child} */
  const body = (title, part) =>
    part &&
    html`<h3>${title}</h3>
    ${Object.entries(part.content ?? {}).map(([type, { schema }]) => html`<pre tabindex="0">${`// ${type}\n${outline(api, schema)}`}</pre>`)}`;
  return html`<details onToggle=${(/** @type {{ currentTarget: HTMLDetailsElement }} */ event) => setOpen(event.currentTarget.open)}>
    <summary>${tag(method.toUpperCase(), { get: "good", delete: "bad" }[method])}<code>${path}</code><span class="hint">${operation.summary}</span></summary>
    ${
      isOpen &&
      html`
      <p>${operation.description}</p>
      <dl class="pairs">${operation.parameters?.map((it) => html`<dt><code>${it.name}</code> in ${it.in}</dt><dd>${it.description ?? outline(api, it.schema)}</dd>`)}</dl>
      ${body("Request", operation.requestBody)}
      ${Object.entries(operation.responses).map(([status, part]) => status !== "default" && body(`Answer ${status}`, part))}`
    }
  </details>`;
}

export function Reference() {
  /** @type {import("../lib/data.js").Loaded<OpenApi>} */
  const { value: api, error } = useGet("openapi.json");
  const [search, setSearch] = useState("");
  const routes = Object.entries(api?.paths ?? {})
    .flatMap(([path, methods]) =>
      Object.entries(methods).map(([method, operation]) => ({ api, path, method, operation })),
    )
    .filter((it) => `${it.method} ${it.path} ${it.operation.summary}`.toLowerCase().includes(search.toLowerCase()));
  const groups = [...Map.groupBy(routes, (it) => it.operation.tags[0])].sort(([a], [b]) => a.localeCompare(b));
  return html`
    <${Heading} title="API">
      <a href="api/v1/openapi.json">openapi.json</a>
      <input type="search" aria-label="Search" placeholder="Search" onInput=${(/** @type {{ currentTarget: HTMLInputElement }} */ event) => setSearch(event.currentTarget.value)} />
    <//>
    <${Problem} error=${error} />
    <pre tabindex="0">curl -H "Authorization: Bearer $TOKEN" ${new URL("api/v1/me", location.href).href}</pre>
    ${groups.map(([title, list]) => html`<${Card} key=${title} title=${title}>${list.map((it) => html`<${Route} key=${it.method + it.path} ...${it} />`)}<//>`)}`;
}
