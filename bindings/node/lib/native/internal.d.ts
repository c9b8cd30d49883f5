// The functions of the native half, in ../../src, and the types that the modules share. None of this is public.

import type { Bounds, ConnectOptions, ListenOptions, Message, Name } from '../index';
import type { Filled } from './loans';

declare const brand: unique symbol;
/** The number of a native object. */
export type Native<Of = string> = number & { [brand]: Of };
export type NativeLoop = Native<'loop'>;
export type NativeHandle = Native<'handle'>;
export type NativeDispatcher = Native<'dispatcher'>;
export type NativeClient = Native<'client'>;
export type NativeServer = Native<'server'>;
export type NativeStream = Native<'stream'>;
export type NativeReader = Native<'reader'>;

export type Payload = string | Buffer;
export type AnyMessage = Message<Payload>;
export type CodedError = Error & { code: string };
export type Callback = (error: CodedError | undefined, value: any) => void;
/** A payload as the native half passes it. `payload.js` finishes it. */
export type Raw = Payload | null;
export type Bytes = string | Uint8Array;
/**
 * `place` is twice the listener's index, plus 1 for a new message, which has a `number` if it is a nested publish.
 * A channel or payload that is `undefined` is that of the last call.
 */
export type Deliver = (place: number, channel?: string, data?: Raw, pattern?: string, number?: number) => void;
/**
 * Delivers the messages that `run.rs` has packed, the first of which has `channel`.
 * Returns 0 if more may follow them, and otherwise after how many it stopped.
 */
export type DeliverRun = (index: number, packed: string, channel: string, pattern?: string) => number;
/** How many messages were missed, if that is known. */
export type Gap = number | null;
/** Two values for each event: a position and a `Raw` payload, or `null` and a `Gap`. */
export type StreamEvents = (Raw | Gap)[];
export type MakeMessage = (channel: string, data: Raw, pattern?: string) => AnyMessage;
export type Call = (data: any, channel: string, pattern: string | undefined) => unknown;
export type Decode = (payload: any) => any;
export type Codec = { encode(value: unknown): Bytes; decode: Decode };
/** A message to publish: a payload, or a topic's value with its payload once that has been needed. */
export type Outgoing = { channel: string; data: Bytes | Filled | undefined; value: unknown; codec: Codec | null };
export type Waiter<T> = { resolve(value: T): void; reject(error: unknown): void };
/** Tells of a failure, or with a listener's index of its gap. */
export type Report = (news: CodedError | Gap, index?: number) => void;
/** Tells of a request's reply, of its end, or of both. An end that is an error is its failure. */
export type Progress = (id: number, reply: Raw | undefined, end: boolean | CodedError) => void;
export type Query = (object: Native, argument?: string) => any;
export type Queries = Record<string, Query>;
/** For each option, the name of its check or its choices. */
export type OptionTable = Record<string, string | string[]>;
/** A client, a server or a stream's reader, as the handle that made it holds it. */
export type Child = { close(): void; closeAsync?(): Promise<void>; caughtUp?(): Promise<unknown>; updateHold?(): void };

export interface Addon extends Record<'bounds' | 'sharing' | `${'connect' | 'listen'}Options`, OptionTable> {
  brokerQueries: Queries;
  clientQueries: Queries;
  serverQueries: Queries;
  defaultCloseTimeout: number;
  release(object: Native): void;
  canonicalName(name: Name): string;

  /** `dispatch` is called outside every `AsyncLocalStorage` store. */
  newLoop(dispatch: (id: number, ...answer: Parameters<Callback>) => void, resource: object): NativeLoop;
  /** Calls it at once, outside every `AsyncLocalStorage` store. */
  callWithoutContext(work: () => void): void;
  /** Adds a reason to keep the loop alive, or takes one away. */
  hold(loop: NativeLoop, more: boolean): void;

  newBroker(): NativeHandle;
  sharedBroker(name: string): NativeHandle;
  attachBroker(external: object): NativeHandle | undefined;
  exportBroker(handle: NativeHandle): object;
  cloneBroker(handle: NativeHandle): NativeHandle;
  releaseBrokerThen(handle: NativeHandle, loop: NativeLoop, id: number): void;
  /** Answers with JSON. */
  peers(handle: NativeHandle, timeout: number | undefined, loop: NativeLoop, id: number): void;
  /** Returns the exit status. */
  runCommand(args: string[]): number;
  brokerId(handle: NativeHandle): string;
  listen(handle: NativeHandle, address: string, options: ListenOptions): NativeServer;
  closeServer(server: NativeServer): void;
  closeServerThen(server: NativeServer, loop: NativeLoop, id: number): void;

  newDispatcher(handle: NativeHandle, loop: NativeLoop, id: number, retryId: number): NativeDispatcher;
  newListener(dispatcher: NativeDispatcher, index: number, asBytes: boolean, bounds?: Bounds): NativeClient;
  forgetListener(dispatcher: NativeDispatcher, client: NativeClient): void;
  /** Twice the count, plus 1 if listeners were queued; or -1 for `NOT_OWN`; or as `room.js` reads it. */
  publish(dispatcher: NativeDispatcher, deliver: Deliver, channel: string, data: Bytes | Native, flags: number, ms?: number): number;
  runNested(dispatcher: NativeDispatcher, deliver: Deliver): void;
  /** Runs listeners for about `ms`, and returns whether more is waiting. */
  drain(dispatcher: NativeDispatcher, deliver: Deliver, deliverRun: DeliverRun, report: Report, ms: number): boolean;
  /** Whether the drain that is under way has used its time. It costs about half of what `performance.now` does. */
  isLate(this: void): boolean;
  position(dispatcher: NativeDispatcher): number;
  /** Whether listeners have had all up to `position`. If not, the retry callback is woken after the next drain. */
  hasRun(dispatcher: NativeDispatcher, position: number): boolean;
  /** Has its callback run on the loop's next turn, if there is one. */
  wake(dispatcher: NativeDispatcher): void;
  resolve(dispatcher: NativeDispatcher, channel: string): unknown[];
  count(dispatcher: NativeDispatcher, published: number, matched: number): void;

  newEndedLoans(): Native;
  newLoan(handle: NativeHandle, size: number, ended: Native): [Buffer, Native];
  /** The memory is not reused until `keeper` has been collected. */
  endLoan(loan: Native, memory: ArrayBufferLike, used: number, ended: Native): [filled: Native, keeper: Buffer];
  joinInLoan(dispatcher: NativeDispatcher, parts: Uint8Array[], size: number): Native;

  newMailbox(handle: NativeHandle, bounds: Bounds, loop: NativeLoop, id: number, lossId: number): NativeClient;
  closeClient(client: NativeClient): void;
  /** Whether a member's work would go on if that many of its group's members in this broker left. */
  hasSuccessor(client: NativeClient, leaving: number): boolean;
  moveUnread(client: NativeClient, into: Buffer): [messages: number, bytes: number, end: CodedError, [number, Gap][]];
  receive<T>(client: NativeClient, asBytes: boolean, make: (...parts: Parameters<MakeMessage>) => T): T | Gap | undefined;
  subscribe(client: NativeClient, kind: number, name: string): number;
  unsubscribe(client: NativeClient, kind: number, name: string): number;
  unsubscribeAll(client: NativeClient, kind: number): number;
  names(client: NativeClient, kind: number): string[];

  newStream(handle: NativeHandle, name: string, keep?: number, ttl?: number): NativeStream;
  streamNames(handle: NativeHandle, pattern: string, loop: NativeLoop, id: number): void;
  /** Given a loop and an id, this and the next three answer there instead. */
  streamPublish(stream: NativeStream, data: Bytes, loop?: NativeLoop, id?: number): string;
  streamRead(stream: NativeStream, after: string | undefined, limit: number, asBytes: boolean, loop?: NativeLoop, id?: number): StreamEvents;
  streamLast(stream: NativeStream, asBytes: boolean, loop?: NativeLoop, id?: number): StreamEvents;
  streamDelete(stream: NativeStream, loop?: NativeLoop, id?: number): boolean;
  newStreamReader(stream: NativeStream, after: string | undefined, loop: NativeLoop, id: number): NativeReader;
  streamReceive(reader: NativeReader, asBytes: boolean): StreamEvents;
  whenReaderIsReady(reader: NativeReader, loop: NativeLoop, id: number): void;
  /** Marks the end of what has been published so far. */
  markReader(reader: NativeReader): number;
  /** The newest mark before which nothing is left to receive. */
  passedMark(reader: NativeReader): number;

  newRequester(handle: NativeHandle, loop: NativeLoop, id: number): Native;
  startRequest(requester: Native, id: number, channel: string, data: Bytes | Native, isLoan: boolean, timeout: number): void;
  cancelRequest(requester: Native, id: number): void;
  /** Waits up to `ms` for a message, and returns whether there was one. */
  takeReply(requester: Native, ms: number, progress: Progress): boolean;
  newResponder(client: NativeClient, channel: string): Native;
  flushResponder(responder: Native, timeout: number, loop: NativeLoop, id: number): void;
  stopResponder(responder: Native): void;
  takeRequest<T>(client: NativeClient, responder: Native, ms: number, asBytes: boolean, make: (to: number, data: Raw) => T): T | undefined;
  reply(responder: Native, to: number, data: Bytes | Native, isLoan: boolean): void;
  failRequest(responder: Native, to: number, text: string): void;

  newPresence(handle: NativeHandle, name: string): Native;
  /** Releasing the entry is leaving. */
  join(room: Native, key: string, value: string): Native;
  entryId(entry: Native): string;
  updateEntry(entry: Native, value: string): void;
  /** Answers with a `Raw` event for each entry. */
  listPresence(room: Native, loop: NativeLoop, id: number): void;
  flushPresence(room: Native, timeout: number, loop: NativeLoop, id: number): void;
  watch(client: NativeClient, room: Native): void;

  connect(url: string, options: ConnectOptions, program: string | undefined, loop: NativeLoop, id: number, hooksId: number, askerId?: number): void;
  giveCredentials(question: Native, username: string | undefined, password: string, expiresIn: number | undefined): void;
  refuseCredentials(question: Native, text: string): void;
  flushClient(client: NativeClient, timeout: number, loop: NativeLoop, id: number): void;
  flush(handle: NativeHandle, timeout: number, loop: NativeLoop, id: number): void;
  awaitEchoes(handle: NativeHandle, timeout: number): void;
  countReceivers(handle: NativeHandle, channel: string, timeout: number, loop: NativeLoop, id: number): void;
  whenIdle(handle: NativeHandle, timeout: number, loop: NativeLoop, id: number): void;
  publishConfirmed(handle: NativeHandle, channel: string, data: Bytes, ms: number, loop: NativeLoop, id: number): void;
}
