// What the console reads of the API's answers. /api/v1/openapi.json has all of them.

type Child = import("preact").ComponentChildren;
type Query = Record<string, string | number | boolean | null | undefined>;
type Rights = { served: boolean; publish: boolean; subscribe: boolean; manage: boolean };
type Page<T> = { items: T[]; next: string | null };

type User = {
  id: number;
  name: string;
  roles: string[];
  email: string | null;
  display_name: string | null;
  has_password: boolean;
};
type Me = User & { isAdmin: boolean; hasMqtt: boolean; may: Record<string, Rights> };
type PageProps = { me: Me; name: string; drafts: Map<string, import("./public/lib/draft.js").Draft> };
type Submission = {
  data: FormData;
  /** Keeps the values whose inputs the user has changed, so that the rest cannot undo what somebody else did. */
  onlyChanged: (values: Record<string, unknown>) => Record<string, unknown>;
};
type Token = {
  id: number;
  user: string;
  label: string | null;
  created_at: string;
  expires_at: string | null;
  is_current?: boolean;
  token?: string;
};
type Role = { name: string } & Record<string, string[]>;

type Room = {
  id: number;
  name: string;
  title: string;
  description: string;
  private: boolean;
  open: boolean;
  moderated: boolean;
  unread: number;
  cursor: number;
  members?: string[];
};
type ChatEvent = {
  type: string;
  id: number;
  user: string | null;
  user_id: number | null;
  name?: string;
  time: string;
  text: string;
  webhook?: string;
  edited_at?: string;
  data?: unknown;
  removable: boolean;
};
type Person = { user: string; name?: string; display_name?: string };
type FeedEntry = {
  id: number;
  type: string;
  from: string;
  to?: string;
  text: string | null;
  data?: unknown;
  time: string;
};

type Notice = {
  id: number;
  rule: string;
  title: string;
  body: string;
  url: string | null;
  priority: string;
  tags: string[];
  time: string;
  read: boolean;
};
type Notifier = {
  name: string;
  type: string;
  addressee: string;
  address: string | null;
  obstacle: string | null;
  public_key?: string;
};
type RuleSettings = {
  rule: string;
  description: string | null;
  notifiers: Record<string, boolean>;
  disabled: string[];
  subscribable: boolean;
  has_keys: boolean;
};
type RuleSubscription = { rule: string; key: string | null };
type QuietHours = { from: string; to: string; time_zone: string };
type Rule = {
  name: string;
  on: string;
  when: string | null;
  to: string[];
  active: string[];
  accepted: number;
  declined: number;
  faults: number;
  last_fault: { cause: string } | null;
};
type Trial = {
  accepted: boolean;
  reason?: string;
  title?: string;
  body?: string;
  timing?: string;
  faults?: string[];
  deliveries?: Delivery[];
};
type Delivery = {
  id: number;
  time: string;
  rule: string;
  title: string;
  notifier: string;
  user: string | null;
  state: string;
  outcome?: string;
  attempts: number;
  reason: string | null;
};

type Queue = {
  name: string;
  waiting: number;
  delayed: number;
  leased: number;
  dead: number;
  oldest_age: number | null;
};
type Job = {
  id: number;
  body?: unknown;
  body_base64?: string;
  attempt: number;
  state?: string;
  created_at: string;
  from?: string;
  error?: string;
  receipt?: string;
};
type BusMessage = { topic: string; payload?: string; payload_base64?: string; retained?: boolean; dropped?: number };
type MqttPeer = {
  node?: string;
  client_id: string;
  user: string | null;
  address: string;
  version: string;
  transport: string;
  connected_at: string;
  in_flight: number;
  dropped: number;
  connected: boolean;
  backlog: number;
  expires_at: string | null;
  subscriptions?: { filter: string; qos: number }[];
};
type RelayStatus = Record<
  | "next_sequence"
  | "resend_from"
  | "waiting_events"
  | "edges"
  | "clients"
  | "events"
  | "deliveries"
  | "repeated_events"
  | "malformed_lines"
  | "skipped_events",
  number
> & { source: string | null; missing: number | null; missing_since: string | null; last_problem: string | null };
type ClusterNode = {
  name: string;
  version: string;
  joined_at: string;
  leads: boolean;
  in_reach: boolean;
  differences: string[];
};
type Status = {
  version: string;
  started_at: string;
  problem: string | null;
  warnings: string[];
  database_bytes: number | null;
  free_bytes: number | null;
  users: number;
  retained_messages: number | null;
  listeners: Record<string, string[]>;
  nodes?: ClusterNode[];
  modules: Record<string, Record<string, number> | undefined>;
};

type Schema = {
  $ref?: string;
  type?: string | string[];
  description?: string;
  enum?: string[];
  items?: Schema;
  properties?: Record<string, Schema>;
  oneOf?: Schema[];
  allOf?: Schema[];
  anyOf?: Schema[];
};
type Content = { content?: Record<string, { schema?: Schema }> };
type Operation = {
  summary: string;
  description?: string;
  tags: string[];
  parameters?: { name: string; in: string; description?: string; schema?: Schema }[];
  requestBody?: Content;
  responses: Record<string, Content>;
};
type OpenApi = { paths: Record<string, Record<string, Operation>>; components: { schemas: Record<string, Schema> } };
