import { call, create, rightsUnder, route } from "../lib/api.js";
import { useAsync, useGet, useList } from "../lib/data.js";
import { Field, Form } from "../lib/form.js";
import { bodyOf, count, cut, duration, time } from "../lib/format.js";
import { Action, Card, Empty, Figures, Heading, Opener, Problem, Table, html, tag, tell } from "../lib/ui.js";

const [SHOWN_IN_LIST, SHOWN_ALONE] = [160, 200000];

/** @type {Record<string, (queue: Queue) => Child>} */
const COUNTS = {
  Waiting: (it) => count(it.waiting),
  Delayed: (it) => count(it.delayed),
  Leased: (it) => count(it.leased),
  Dead: (it) => (it.dead ? tag(count(it.dead), "bad") : "0"),
  Oldest: (it) => duration(it.oldest_age),
};

/** @param {Job} job */
function body(job) {
  const text = bodyOf(job);
  return html`<code>${cut(text, SHOWN_IN_LIST)}</code>
    ${text.length > SHOWN_IN_LIST && html`<${Opener} kind="quiet" label="Show" title="Job ${job.id}">${() => html`<pre tabindex="0">${cut(text, SHOWN_ALONE)}</pre>`}<//>`}`;
}

/** @type {Record<string, (job: Job) => Child>} */
const JOB = { Id: (it) => it.id, Body: body, Attempts: (it) => it.attempt, Added: (it) => time(it.created_at) };

/** @param {PageProps} props */
function OneQueue({ name }) {
  const path = route`queues/${name}`;
  /** @type {import("../lib/data.js").Loaded<Queue>} */
  const queue = useGet(path, 2);
  const [jobs, dead] = [useList(`${path}/jobs?limit=20`, 3), useList(`${path}/dead?limit=20`, 3)];
  /** @type {(method: string, part: string, body?: object) => Promise<unknown>} */
  const change = (method, part, body) =>
    call(method, `${path}/${part}`, body).finally(() => Promise.all([queue, jobs, dead].map((it) => it.reload())));
  const redrive = (/** @type {number[] | undefined} */ ids) =>
    change("POST", "redrive", { ids }).then(() => tell("Sent back to the queue."));
  const [{ value }, identify] = [queue, (/** @type {Job} */ job) => job.id];
  const may = useAsync(name, () => rightsUnder(`$queue/${name}`)).value?.[0];
  // A queue's creator manages it too.
  const mayManage = may?.manage || may?.publish;
  const deadColumns = {
    ...JOB,
    Error: (/** @type {Job} */ it) => it.error ?? "–",
    "": (/** @type {Job} */ it) => mayManage && html`<${Action} kind="quiet" run=${() => redrive([it.id])}>Redrive<//>`,
  };
  const purge = (/** @type {string} */ part) =>
    html`<${Action} kind="danger" ask="Delete all of these for good?" run=${() => change("DELETE", part)}>Purge<//>`;
  return html`
    <${Heading} title=${html`<a href="#/queues">Queues</a> / <bdi>${name}</bdi>`} />
    <${Problem} error=${queue.error} />
    ${
      value &&
      html`
      <${Figures} figures=${Object.fromEntries(Object.entries(COUNTS).map(([label, cell]) => [label, label === "Dead" ? count(value.dead) : cell(value)]))} />
      <${Card} title="Dead letters" actions=${mayManage && value.dead > 0 && html`<${Action} run=${() => redrive(undefined)}>Redrive all<//>${purge("dead")}`}>
        <${Table} list=${dead} columns=${deadColumns} identify=${identify} empty=${html`<p class="hint">No job has used up its attempts.</p>`} />
      <//>
      <${Card} title="Jobs" actions=${mayManage && Boolean(jobs.value?.length) && purge("jobs")}>
        <${Table} list=${jobs} columns=${{ ...JOB, State: (/** @type {Job} */ it) => tag(it.state) }} identify=${identify} empty=${html`<${Empty} command="messagingd queue send QUEUE 'A job'">The queue is empty.<//>`} />
        ${may?.publish && html`<${Form} kind="inline" submit="Add a job" run=${(/** @type {object} */ job) => change("POST", "jobs", job)}><${Field} label="Body" name="body" required /><//>`}
      <//>`
    }`;
}

/** @param {PageProps} props */
function AllQueues({ me }) {
  const columns = {
    Name: (/** @type {Queue} */ it) => html`<a href=${route`#/queues/${it.name}`}>${it.name}</a>`,
    ...COUNTS,
  };
  const add = (/** @type {{ name: string }} */ { name }) =>
    create("queue", route`queues/${name}`, {}).then(() => (location.hash = route`#/queues/${name}`));
  const form = () => html`<${Form} submit="Create" run=${add}><${Field} label="Name" name="name" required /><//>`;
  const empty = html`<${Empty} command=${"messagingd queue create resize\nmessagingd queue send resize cat.jpg"}>There is no queue yet.<//>`;
  return html`
    <${Heading} title="Queues">${me.may.queues.publish && html`<${Opener} label="New queue">${form}<//>`}<//>
    <${Card}><${Table} list=${useList("queues", 2)} columns=${columns} empty=${empty} /><//>`;
}

/** @param {PageProps} props */
export const Queues = (props) => html`<${props.name ? OneQueue : AllQueues} ...${props} />`;
