/// <reference types="node" />

/** A channel or a pattern. A byte that is not UTF-8 comes back as the lone surrogate U+DC00 plus that byte. */
export type Name = string | Uint8Array;

/** A payload. A string is sent as UTF-8, and a view as the bytes that it covers. */
export type Data = string | ArrayBufferLike | ArrayBufferView;

export interface Message<T = string> {
  channel: string;
  data: T;
  /** The pattern that matched, or `undefined` for a subscription to the channel itself. */
  pattern: string | undefined;
}

/** If it returns a promise, a rejection counts as its exception. */
export type Listener<T = string> = (data: T, channel: string, pattern: string | undefined) => unknown;

export interface BrokerOptions {
  /**
   * Hears of a listener's exception and of a payload that a topic cannot decode, with the message, and of loss that
   * nobody chose and of a publish that is held up, with none. Without it the first is an uncaught exception once the
   * fan-out has ended, and the others are process warnings.
   */
  onError?: ((error: unknown, message: Message<string | Buffer> | undefined) => void) | undefined;
}

/** How much may wait: in a mailbox, or for a listener when the publisher is not its own thread's JavaScript. */
export interface Bounds {
  /** By default there is no bound. */
  maxMessages?: number | undefined;
  /** 32 MiB by default. A message counts its channel, pattern and payload, and 64 bytes more. */
  maxBytes?: number | undefined;
  /** By default `'block'`: publishers wait for as long as it keeps taking messages. The others never make them wait. */
  overflow?: 'disconnect' | 'drop_oldest' | 'drop_newest' | 'block' | undefined;
  /** After how many milliseconds without taking a message it is stalled, and loses its oldest. 10,000 by default. */
  blockTimeout?: number | undefined;
  /** Keeps only the newest waiting message of each channel and subscription. Those replaced count in `dropped`. */
  latest?: boolean | undefined;
  /** Hears how many messages were missed, or `null` if that is not known, after every older one and before any newer. */
  onGap?: ((missed: number | null) => unknown) | undefined;
}

export interface MailboxOptions extends Bounds {
  /**
   * Each message goes to only one of the subscribers that have this name, in any process: whichever is ready first. One that
   * closes hands back what it has not begun. What a killed one held is lost. The bounds are those of the group's queue.
   */
  group?: string | undefined;
  /** How many messages a member of a group may hold that it has not begun. 1 by default. More is faster, and less fair. */
  prefetch?: number | undefined;
  /** With `false` it does not get what its own broker publishes, through any handle or thread. */
  echo?: boolean | undefined;
  /** Payloads are `Buffer`s, not strings. */
  buffer?: boolean | undefined;
  /** Closes the client when it aborts. */
  signal?: AbortSignal | undefined;
}

export interface ClientOptions extends MailboxOptions {
  /** Closes the client just before its first delivery. */
  once?: boolean | undefined;
  /**
   * A listener in a group runs from the event loop, and takes no further message while this many of its promises are
   * pending, so that a slow worker gets less. 1 by default, and it may be `Infinity`.
   */
  concurrency?: number | undefined;
}

export interface GetOptions {
  /** In milliseconds. By default there is none. */
  timeout?: number | undefined;
  /** Rejects this one call with the signal's reason. The mailbox stays open. */
  signal?: AbortSignal | undefined;
}

export interface NextOptions extends GetOptions {
  /** The payload is a `Buffer`, not a string. */
  buffer?: boolean | undefined;
}

/** What it returns, or what that resolves to, is the reply. If it fails, the requester gets `ERR_PUBSUB_REMOTE` and its message. */
export type Handler<T = string, Reply = Data | readonly Data[] | void> = (data: T, channel: string) => Reply | PromiseLike<Reply>;

/** The servers of one channel share its requests as a group does. */
export interface ServeOptions extends Omit<ClientOptions, 'group' | 'latest' | 'onGap' | 'once'> {
  /** How many requests an async handler may have under way. 1 by default. One that asks its own channel needs more. */
  concurrency?: number | undefined;
}

export interface RequestOptions extends WaitOptions {
  /** Cancels the request, which rejects with the signal's reason. A handler that has begun goes on. */
  signal?: AbortSignal | undefined;
  /** Replies are `Buffer`s, not strings. */
  buffer?: boolean | undefined;
}

/** How a `request` or a `gather` fails. */
export interface RequestError<Reply = string> extends Error {
  /** Nobody serves the channel; the handler failed, with this message; the server died; the time ran out; the broker closed. */
  code: `ERR_PUBSUB_${'NO_RESPONDERS' | 'REMOTE' | 'CONNECTION' | 'TIMEOUT' | 'CLOSED'}`;
  /** From `gather`: the replies that did come. */
  replies?: Reply[];
}

/** Receives until it is closed. */
export interface Receiver extends Disposable {
  /** Lets it keep the event loop alive if others can reach the broker. This is the default. */
  ref(): this;
  unref(): this;
  hasRef(): boolean;
  readonly closed: boolean;
  close(): void;
}

/** Answers the requests of one channel. */
export interface Service extends Receiver, AsyncDisposable {
  /** Resolves once requesters everywhere can see it. Only Redis needs that. */
  flush(options?: WaitOptions): Promise<void>;
  /** Hands back the requests that it has not begun. Those that it has are still answered. */
  close(): void;
  /** Like `close`, and resolves once the requests that it has begun are answered. */
  [Symbol.asyncDispose](): Promise<void>;
}

export interface PresenceEntry<T> {
  /** It tells apart the entries of one key, as from two tabs. */
  id: string;
  key: string;
  value: T;
}

export interface PresenceEvent<T> {
  kind: 'join' | 'update' | 'leave';
  /** That of a leave has the last value. */
  entry: PresenceEntry<T>;
}

export type PresenceListener<T> = (event: PresenceEvent<T>) => unknown;

export interface WatchOptions {
  /** Closes the watch when it aborts. */
  signal?: AbortSignal | undefined;
}

export interface Watch extends Receiver {
  /** Resolves once the watch has begun, and the listener has had a join for each entry that was there. */
  flush(options?: WaitOptions): Promise<void>;
}

/** An entry of this broker's. It stays until it leaves, its broker closes or its process dies, and keeps no process alive. */
export interface Joined<T> extends Disposable {
  readonly id: string;
  readonly key: string;
  /** The same value again makes no event. It throws `ERR_PUBSUB_CLOSED` once the entry has left. */
  update(value: T): void;
  leave(): void;
}

/** Who is in a room. Values are JSON, as a topic's. An entry whose value is not goes to `onError`, and is skipped. */
export interface Presence<T> {
  readonly name: string;
  /** It never waits. The value is `null` by default. */
  join(key: Name, ...value: null extends T ? [value?: T] : [value: T]): Joined<T>;
  /** Oldest first. It shows this broker's earlier calls. */
  list(): Promise<PresenceEntry<T>[]>;
  /** Calls the listener from the event loop with a join for each entry that is there, and then with each change. */
  watch(listener: PresenceListener<T>, options?: WatchOptions): Watch;
  /** Resolves once everybody's `list` shows this broker's earlier calls. Only Redis needs that. */
  flush(options?: WaitOptions): Promise<void>;
}

export interface PeersOptions {
  /** Milliseconds in which a member must answer, or else it is listed as stalled. 1,000 by default. */
  timeout?: number | undefined;
}

/** A member of a bus, or a broker on Redis that was given a `name`. */
export interface Peer {
  id: string;
  name: string;
  host: string;
  pid: number;
  isSelf: boolean;
  /** It did not answer, or one of its clients is stalled. */
  stalled: boolean;
  /** `null` if it did not answer. */
  totals: Totals | null;
  clients: PeerClient[];
  /** On a bus, what it has sent that the peer with the id `to` has not taken, and whether its publishes wait for that one. */
  sending: { to: string; messages: number; bytes: number; dropped: number; heldUp: boolean }[];
}

export interface PeerClient {
  /** One that is `'unknown'` stands for all the clients of a peer that did not answer. */
  kind: 'mailbox' | 'callback' | 'server' | 'unknown';
  /** Its channels and patterns, sorted. A long list is cut short. */
  subscriptions: string[];
  subscriptionCount: number;
  group: string | null;
  queuedMessages: number;
  queuedBytes: number;
  dropped: number;
  /** Its publishers must wait. */
  full: boolean;
  stalled: boolean;
}

export interface Credentials {
  /** By default the URL's user. */
  username?: string | undefined;
  password: string;
  /** Milliseconds from now. Open connections log in again after two thirds of that, with no gap. */
  expiresIn?: number | undefined;
}

export interface DrainOptions {
  /** Milliseconds until the call rejects with `ERR_PUBSUB_TIMEOUT`. By default there is none. */
  timeout?: number | undefined;
}

/** How a topic's values become payloads, and back. `Payload` is `Buffer` with `buffer: true`. */
export interface TopicOptions<T, Payload = string> {
  /** By default JSON, which throws a `TypeError` for a value that it would change, such as `NaN`, a `Map` or a `Date`. */
  encode?: ((value: T) => Data) | undefined;
  /** By default JSON, with a `BigInt` for an integer past 2^53. If it throws, `onError` hears of the skipped message. */
  decode?: ((data: Payload) => T) | undefined;
  /**
   * For an emitter within one thread. That thread's listeners of a topic with this option and the same `decode` get the
   * published object itself, and `encode` is called only if some other receiver needs the bytes.
   */
  byReference?: boolean | undefined;
}

/** Times are in milliseconds. */
export interface ConnectOptions extends BrokerOptions {
  /** What errors, reports and `peers` call this broker: up to 56 bytes. By default the script's file name. */
  name?: string | undefined;
  /** Channels use `SPUBLISH` and `SSUBSCRIBE`, which scale over a Redis cluster. A pattern is then `ERR_PUBSUB_SHARDED`. */
  sharded?: boolean | undefined;
  /** Gives the credentials for each connection to Redis, and new ones before they expire. A failure is `ERR_PUBSUB_AUTH`. */
  credentials?: (() => Credentials | PromiseLike<Credentials>) | undefined;
  /** Hears that the link broke or is back. Messages published elsewhere in between were missed. */
  onStatus?: ((status: 'connected' | 'disconnected', cause: string) => void) | undefined;
  /** For each attempt to connect. 10,000 by default. */
  timeout?: number | undefined;
  /** The PEM file of the authorities that `rediss://` trusts. */
  caFile?: string | undefined;
  /** The PEM file of the certificate, and its chain, to show a server that asks for one. */
  certFile?: string | undefined;
  /** The PEM file of that certificate's private key, unless it is in `certFile`. */
  keyFile?: string | undefined;
  /** With `false`, connecting does not wait for the server, and one that is not up yet is an outage. */
  wait?: boolean | undefined;
  /** How often a silent link is tested. 5,000 by default. */
  heartbeat?: number | undefined;
  /** How much may wait to be sent before `publish` waits, or in an outage throws `ERR_PUBSUB_BUFFER_FULL`. 64 MiB by default. */
  maxBufferedBytes?: number | undefined;
  /** About how much the streams of a broker or a bus may keep, before a publish rejects with `ERR_PUBSUB_LIMIT`. 1 GiB by default. */
  maxKeptBytes?: number | undefined;
  /** How long closing may deliver to listeners, and then wait to send what is pending. 2,000 by default. */
  closeTimeout?: number | undefined;
}

export interface WaitOptions {
  /** Milliseconds until the call rejects with `ERR_PUBSUB_TIMEOUT`. 10,000 by default, and it may be `Infinity`. */
  timeout?: number | undefined;
}

export interface ListenOptions {
  /** Required on any interface but loopback, and on a bus for any TCP address. */
  password?: string | Uint8Array | undefined;
  /** 10,000 by default. */
  maxConnections?: number | undefined;
  /** How much may wait for one connection before it is closed. 32 MiB by default. */
  maxBytes?: number | undefined;
  /** How much all connections may hold before those furthest behind are closed. 512 MiB, or four times `maxBytes`. */
  maxTotalBytes?: number | undefined;
  /** The largest command. By default the largest payload fits. */
  maxFrameBytes?: number | undefined;
  /** For each connection. 1,000,000 by default. */
  maxSubscriptions?: number | undefined;
  /** Milliseconds in which a connection must give the password. 10,000 by default. */
  authTimeout?: number | undefined;
}

export interface ServerTotals {
  /** Connections that are open. */
  connections: number;
  /** Connections that were let in, since the start. */
  accepted: number;
  /** Those turned away at the limit, or closed for speaking HTTP, breaking the protocol or not authenticating. */
  refused: number;
  /** Those closed because they fell behind. */
  overflowed: number;
}

/** Serves a broker to Redis clients. It keeps the event loop alive until it is closed or `unref`ed. */
export interface Server extends Disposable {
  /** `undefined` on a Unix socket. */
  readonly port: number | undefined;
  totals(): ServerTotals;
  ref(): this;
  unref(): this;
  hasRef(): boolean;
  /** Closes every connection, and returns once the port is free. */
  close(): void;
}

export interface Queued {
  messages: number;
  /** As `maxBytes` counts them. */
  bytes: number;
}

export interface Totals {
  /** Clients that are not closed. */
  clients: number;
  /** Channels that have a subscriber. */
  channels: number;
  /** Distinct patterns, of both kinds. */
  patterns: number;
  /** Publishes that succeeded. */
  published: number;
  /** The subscriptions that those matched, less `dropped`. */
  delivered: number;
  /** Messages lost to full mailboxes and backlogs. */
  dropped: number;
}

/** On an embedded broker these stay 0. */
export interface LinkTotals {
  /** How often the link has come back after an outage. On a bus, how often a stalled member has read again. */
  reconnects: number;
  /** What counts towards `maxBufferedBytes` now. */
  bufferedBytes: number;
  /** Publishes that an outage may have lost. On a bus, messages that were dropped for stalled members. */
  possiblyLost: number;
}

/** A set of subscriptions. Each call that changes it returns how many channels and patterns it then holds. */
export interface Client extends Disposable {
  subscribe(...channels: Name[]): number;
  /** Redis patterns: `*`, `?`, `[a-z]`. */
  psubscribe(...patterns: Name[]): number;
  /** Path patterns: `*` within a level, `**` across levels, `{a,b}`. */
  pathSubscribe(...patterns: Name[]): number;
  /** With no names, every channel. */
  unsubscribe(...channels: Name[]): number;
  /** With no names, every pattern of both kinds. */
  punsubscribe(...patterns: Name[]): number;
  /** With no names, every path pattern. */
  pathUnsubscribe(...patterns: Name[]): number;

  channels(): string[];
  patterns(): string[];
  pathPatterns(): string[];
  /** How many messages it has lost to overflow, or left waiting for its listener when it unsubscribed or closed. */
  readonly dropped: number;
  /** How many times it may have missed messages that `dropped` cannot count, as in an outage. */
  readonly gaps: number;
  /** Whether it has fallen behind under `'disconnect'`, and so lost its subscriptions. */
  readonly overflowed: boolean;
  /** What waits for it. */
  readonly queued: Queued;
  /** Resolves once its subscriptions hold for publishers everywhere. It does not fail for anybody's lost publishes. */
  flush(options?: WaitOptions): Promise<void>;

  /** Lets its subscriptions keep the event loop alive if others can feed them. This is the default. */
  ref(): this;
  unref(): this;
  hasRef(): boolean;

  readonly closed: boolean;
  /** Ends its subscriptions. Its listener is not called again; what is in a mailbox stays readable. */
  close(): void;
}

/** A client whose items wait to be read. Iteration ends when it is closed and empty, and leaving a loop closes it. */
export interface MailboxOf<Item> extends Client, AsyncIterable<Item> {
  /**
   * The next item, or `null` if the timeout passes. Once a mailbox that has ended is empty, this rejects
   * with the code `ERR_PUBSUB_CLOSED` or `ERR_PUBSUB_OVERFLOW`.
   */
  get(options?: GetOptions & { timeout?: undefined }): Promise<Item>;
  get(options?: GetOptions): Promise<Item | null>;
  /** Like `get`, but returns at once: `null` if nothing waits. */
  tryGet(): Item | null;
  [Symbol.asyncIterator](): AsyncIterableIterator<Item>;
}

/** A mailbox of messages. */
export interface Mailbox<T = string> extends MailboxOf<Message<T>> {}

/** A channel that carries values. */
export interface Topic<T> {
  /** The channel, or for `psubscribe` and `pmailbox` the Redis pattern. */
  readonly name: string;
  /** As the broker's. Every receiver gets `decode(encode(value))`, unless the topic is `byReference`. */
  publish(value: T): number;
  publishAsync(value: T): Promise<number>;
  publishConfirmed(value: T, options?: WaitOptions): Promise<number>;
  subscribe(listener: Listener<T>, options?: Omit<ClientOptions, 'buffer'>): Client;
  /** A mailbox of values, subscribed to the channel. */
  mailbox(options?: Omit<MailboxOptions, 'buffer'>): MailboxOf<T>;
  /** Listens to every channel that matches the name. */
  psubscribe(listener: Listener<T>, options?: Omit<ClientOptions, 'buffer'>): Client;
  /** A mailbox for every channel that matches the name. */
  pmailbox(options?: Omit<MailboxOptions, 'buffer'>): MailboxOf<[value: T, channel: string]>;
  /** As the broker's. Requests and replies both pass through `encode` and `decode`, and `undefined` is sent as `null`. */
  serve(handler: Handler<T, unknown>, options?: Omit<ServeOptions, 'buffer'>): Service;
  request<Reply = unknown>(value: T, options?: Omit<RequestOptions, 'buffer'>): Promise<Reply>;
  gather<Reply = unknown>(value: T, options?: Omit<RequestOptions, 'buffer'>): Promise<Reply[]>;
}

export interface StreamOptions<T, Payload = string> extends Omit<TopicOptions<T, Payload>, 'byReference'> {
  /** Its publishes trim the stream to this many of the newest messages. 1,000 by default. */
  keep?: number | undefined;
  /** The stream goes this many milliseconds after its last publish. By default it stays. */
  ttl?: number | undefined;
}

/** A position is a short ASCII string that means the same in every process. Positions do not sort. */
export type StreamEntry<T> = [position: string, value: T];

/** If it returns a promise, the next call waits for that. */
export type StreamHandler<T> = (position: string, value: T) => unknown;

export interface StreamReadOptions {
  /** A position, or `'now'` to skip what is kept. By default the oldest comes first. Other text is `ERR_PUBSUB_INVALID`. */
  after?: string | null | undefined;
  /** The most entries to give. By default there is no bound. */
  limit?: number | undefined;
}

export interface StreamReaderOptions extends Pick<StreamReadOptions, 'after'> {
  /** Hears how many messages are no longer kept, or `null`. Without it, `get` rejects once with a `GapError`, or `onError` hears. */
  onGap?: ((missed: number | null) => unknown) | undefined;
  /** Closes the reader when it aborts. */
  signal?: AbortSignal | undefined;
}

/** Messages that were asked for are no longer kept. */
export interface GapError<T = unknown> extends Error {
  code: 'ERR_PUBSUB_GAP';
  /** How many, if that is known. */
  missed: number | null;
  /** From `read`: those that are kept. */
  entries?: StreamEntry<T>[];
}

/** Follows a stream. Its entries wait in the stream, so it slows no publisher. */
export interface StreamReader extends Receiver {
  /** Resolves once it is settled where the reader begins. Only `after: 'now'` on Redis needs that. */
  flush(): Promise<void>;
  /** Lets a handler, or a `get` that waits, keep the event loop alive if others can publish. This is the default. */
  ref(): this;
  /** What it has not given stays in the stream. */
  close(): void;
}

/** Iteration ends when it is closed, and leaving a loop closes it. An error that it throws leaves it open. */
export interface StreamMailbox<T> extends StreamReader, AsyncIterable<StreamEntry<T>> {
  /** The next entry, or `null` if the timeout passes. Once it is closed, this rejects with `ERR_PUBSUB_CLOSED`. */
  get(options?: GetOptions & { timeout?: undefined }): Promise<StreamEntry<T>>;
  get(options?: GetOptions): Promise<StreamEntry<T> | null>;
  [Symbol.asyncIterator](): AsyncIterableIterator<StreamEntry<T>>;
}

/** A channel that remembers its newest values. Its calls take effect in their order, whether or not each is awaited. */
export interface Stream<T> {
  /** Also that of the plain channel, which gets a copy of each message. */
  readonly name: string;
  /** Resolves to the value's position. It rejects with `ERR_PUBSUB_LIMIT` or `ERR_PUBSUB_STORAGE` if there is no room. */
  publish(value: T): Promise<string>;
  /** What is kept. It rejects with a `GapError`, or with what `decode` throws. */
  read(options?: StreamReadOptions): Promise<StreamEntry<T>[]>;
  /** The newest entry, or `null` if the stream does not exist. */
  last(): Promise<StreamEntry<T> | null>;
  /** Resolves to whether it existed. Its readers get a gap, and then what is published next. */
  delete(): Promise<boolean>;
  /** Gives what is kept, and then what is published. */
  mailbox(options?: StreamReaderOptions): StreamMailbox<T>;
  /** Calls the handler from the event loop for what a mailbox would give, until it is closed. */
  subscribe(handler: StreamHandler<T>, options?: StreamReaderOptions): StreamReader;
}

type Text<Options> = Options & { buffer?: false | undefined };
type Bytes<Options> = Options & { buffer: true };
/** A broker whose topics are typed takes no other names. */
type AnyName<Topics> = unknown extends Topics ? Name : never;

/**
 * A handle to a bus of channels and patterns. `Topics` may give the type of each topic's values by its name, as in
 * ``Broker<{ orders: Order; [room: `room.${string}`]: Line }>``. Only the compiler checks those.
 */
export class Broker<Topics extends object = any> implements Disposable, AsyncDisposable {
  /** A private broker. It starts no thread, and never keeps the process alive. */
  constructor(options?: BrokerOptions);
  /** A handle to the broker of this name, which all the threads of the process share. */
  static shared<Topics extends object = any>(name: string, options?: BrokerOptions): Broker<Topics>;
  /** A handle to the broker behind a `broker.handle`, or an external from `pubsub_node_wrap`. */
  static attach<Topics extends object = any>(handle: object, options?: BrokerOptions): Broker<Topics>;
  /** A broker on Redis or Valkey, or on the bus `ipc://NAME`. `memory://` is private, and `memory://NAME` shared. */
  static connect<Topics extends object = any>(url: string, options?: ConnectOptions): Promise<Broker<Topics>>;

  /** An external for a native addon or another copy of this package. The broker stays open while it is reachable. */
  get handle(): object;

  /** Runs this thread's listeners, blocks while a subscriber is full, and returns how many matched. A list is joined. */
  publish(channel: Name, data: Data | readonly Data[]): number;
  /** Like `publish`, but waits for room while the event loop runs. */
  publishAsync(channel: Name, data: Data | readonly Data[]): Promise<number>;
  /** Resolves to the server's count of receivers. On an embedded broker it is `publish`. */
  publishConfirmed(channel: Name, data: Data | readonly Data[], options?: WaitOptions): Promise<number>;
  /** Memory to write a payload in, which may hold earlier ones. Publishing it copies nothing, and leaves it empty. */
  loan(size: number): Buffer;
  /** Resolves once the server has acknowledged every earlier publish and subscription, or rejects with what failed. */
  flush(options?: WaitOptions): Promise<void>;
  /** Resolves once this handle's listeners have had what waits for them, and their promises have settled. */
  drain(options?: DrainOptions): Promise<void>;

  /** A channel of values, by default as JSON. */
  topic<T = unknown>(name: AnyName<Topics>, options?: Text<TopicOptions<T>>): Topic<T>;
  topic<T = unknown>(name: AnyName<Topics>, options: Bytes<TopicOptions<T, Buffer>>): Topic<T>;
  topic<Key extends keyof Topics & string>(name: Key, options?: Text<TopicOptions<Topics[Key]>>): Topic<Topics[Key]>;
  topic<Key extends keyof Topics & string>(name: Key, options: Bytes<TopicOptions<Topics[Key], Buffer>>): Topic<Topics[Key]>;
  /** A channel that remembers its newest values, by default as JSON. */
  stream<T = unknown>(name: Name, options?: Text<StreamOptions<T>>): Stream<T>;
  stream<T = unknown>(name: Name, options: Bytes<StreamOptions<T, Buffer>>): Stream<T>;
  /** The sorted names of the streams that exist, and match a Redis pattern if one is given. */
  streams(pattern?: Name): Promise<string[]>;
  /** The next message, or `null` if the timeout passes. It has subscribed by the time that it returns its promise. */
  next(channel: Name, options?: Text<NextOptions> & { timeout?: undefined }): Promise<Message>;
  next(channel: Name, options: Bytes<NextOptions> & { timeout?: undefined }): Promise<Message<Buffer>>;
  next(channel: Name, options?: Text<NextOptions>): Promise<Message | null>;
  next(channel: Name, options: Bytes<NextOptions>): Promise<Message<Buffer> | null>;
  next(channel: Name, options?: NextOptions): Promise<Message<string | Buffer> | null>;

  /**
   * Serves Redis's protocol on a loopback port (0 picks one), `'host:port'` or `'unix:PATH'`. On a bus a TCP address
   * needs a password, and the default is the socket `redis.sock` in the bus's directory.
   */
  listen(address?: number | string, options?: ListenOptions): Server;

  /** A client with no subscriptions yet. It goes on receiving until it is closed. */
  client(listener: Listener, options?: Text<ClientOptions>): Client;
  client(listener: Listener<Buffer>, options: Bytes<ClientOptions>): Client;
  client(listener: Listener<string | Buffer>, options?: ClientOptions): Client;
  /** A client and its first subscription. */
  subscribe(channel: Name, listener: Listener, options?: Text<ClientOptions>): Client;
  subscribe(channel: Name, listener: Listener<Buffer>, options: Bytes<ClientOptions>): Client;
  subscribe(channel: Name, listener: Listener<string | Buffer>, options?: ClientOptions): Client;
  /** A client and its first Redis pattern. */
  psubscribe(pattern: Name, listener: Listener, options?: Text<ClientOptions>): Client;
  psubscribe(pattern: Name, listener: Listener<Buffer>, options: Bytes<ClientOptions>): Client;
  psubscribe(pattern: Name, listener: Listener<string | Buffer>, options?: ClientOptions): Client;
  /** A client and its first path pattern. */
  pathSubscribe(pattern: Name, listener: Listener, options?: Text<ClientOptions>): Client;
  pathSubscribe(pattern: Name, listener: Listener<Buffer>, options: Bytes<ClientOptions>): Client;
  pathSubscribe(pattern: Name, listener: Listener<string | Buffer>, options?: ClientOptions): Client;
  /** A mailbox with no subscriptions yet. */
  mailbox(options?: Text<MailboxOptions>): Mailbox;
  mailbox(options: Bytes<MailboxOptions>): Mailbox<Buffer>;
  mailbox(options?: MailboxOptions): Mailbox<string | Buffer>;

  /** Answers requests with what the handler returns. It runs from the event loop, with an empty async context. */
  serve(channel: Name, handler: Handler, options?: Text<ServeOptions>): Service;
  serve(channel: Name, handler: Handler<Buffer>, options: Bytes<ServeOptions>): Service;
  /** The reply of one of the channel's servers. It rejects with a `RequestError`, and keeps the process alive until it settles. */
  request(channel: Name, data: Data | readonly Data[], options?: Text<RequestOptions>): Promise<string>;
  request(channel: Name, data: Data | readonly Data[], options: Bytes<RequestOptions>): Promise<Buffer>;
  /** The replies of all its servers, in the order of their arrival. One that dies is left out, and with none the list is empty. */
  gather(channel: Name, data: Data | readonly Data[], options?: Text<RequestOptions>): Promise<string[]>;
  gather(channel: Name, data: Data | readonly Data[], options: Bytes<RequestOptions>): Promise<Buffer[]>;
  /** A room, in which every process can see who has joined. */
  presence<T = unknown>(room: Name): Presence<T>;

  /** The members of a bus, frozen ones too, or on Redis the brokers that were given a `name`. They are sorted by name. */
  peers(options?: PeersOptions): Promise<Peer[]>;
  /** The channels that have a subscriber, and match a Redis pattern if one is given, in no order. */
  channels(pattern?: Name): string[];
  /** How many clients are subscribed to the channel. Patterns do not count. */
  numsub(channel: Name): number;
  /** How many distinct patterns have a subscriber. */
  numpat(): number;
  totals(): Totals;
  linkTotals(): LinkTotals;
  /** Whether the broker goes through a server or a bus, and if so whether the link is up. */
  get status(): 'embedded' | 'connected' | 'disconnected';
  /** How many members the bus has, this one included: 1 on an embedded broker, and `undefined` on a server. */
  get members(): number | undefined;

  get closed(): boolean;
  /**
   * Delivers what waits for its listeners, closes the clients and servers made through it, and releases this handle.
   * It cannot wait for promises, so a group's last member begins all that waits at once. `await using` keeps to `concurrency`.
   */
  close(): void;
  [Symbol.dispose](): void;
  /** Stops its servers, leaves its groups, drains for up to `closeTimeout`, and closes. It never blocks the event loop. */
  [Symbol.asyncDispose](): Promise<void>;
}

export {};
