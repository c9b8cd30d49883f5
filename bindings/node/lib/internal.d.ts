// The functions of the native half, in ../src, and the types that the modules share. None of this is public.

import type { Bounds, BrokerOptions, ConnectOptions, Data, ListenOptions, Message, Name } from './index';

declare const brand: unique symbol;
/** The number of a native object. */
export type Native<Of = string> = number & { [brand]: Of };
export type NativeLoop = Native<'loop'>;
export type NativeHandle = Native<'handle'>;
export type NativeDispatcher = Native<'dispatcher'>;
export type NativeClient = Native<'client'>;
export type NativeServer = Native<'server'>;

export type Payload = string | Buffer;
export type AnyMessage = Message<Payload>;
export type CodedError = Error & { code: string };
export type Callback = (error: CodedError | undefined, value: any) => void;
export type Deliver = (index: number, channel?: string, data?: Payload, pattern?: string) => void;
export type MakeMessage = (channel: string, data: Payload, pattern?: string) => AnyMessage;
export type Call = (data: Payload, channel: string, pattern: string | undefined) => unknown;
export type Query = (object: Native, argument?: string) => any;
export type Queries = Record<string, Query>;
/** For each option, the name of its check or its choices. */
export type OptionTable = Record<string, string | string[]>;
/** A client or a server, as the handle that made it holds it. */
export type Child = { deref(): { close(): void; updateHold?(): void } | undefined };

/** What a dispatcher needs of a handle. */
export interface Handle {
  native: NativeHandle;
  entry: WeakRef<Handle>;
  children: Set<Child>;
  onError: BrokerOptions['onError'];
  fail(error: unknown, message: AnyMessage | undefined): void;
}

/** What a dispatcher needs of a listener. */
export interface Listener {
  index: number;
  buffer: boolean;
  call: Call;
  closed: boolean;
  isOwed: boolean;
  hasUsed(kind: number): boolean;
  fail(error: unknown, message: AnyMessage): void;
  watch(result: unknown, message: AnyMessage): void;
  noticeOverflow(): void;
}

export interface Addon extends Record<'bounds' | `${'connect' | 'listen'}Options`, OptionTable> {
  brokerQueries: Queries;
  clientQueries: Queries;
  serverQueries: Queries;
  release(object: Native): void;
  canonicalName(name: Name): string;

  newLoop(dispatch: (id: number, error: CodedError | undefined, value: unknown) => void): NativeLoop;
  /** Adds a reason to keep the loop alive, or takes one away. */
  hold(loop: NativeLoop, more: boolean): void;
  /** Runs a callback on the loop's next turn, if it has one. */
  post(loop: NativeLoop, id: number): void;

  newBroker(): NativeHandle;
  sharedBroker(name: string): NativeHandle;
  attachBroker(external: object): NativeHandle | undefined;
  exportBroker(handle: NativeHandle): object;
  brokerId(handle: NativeHandle): string;
  listen(handle: NativeHandle, address: string, options: ListenOptions): NativeServer;
  closeServer(server: NativeServer): void;

  newDispatcher(handle: NativeHandle, loop: NativeLoop, id: number): NativeDispatcher;
  newListener(dispatcher: NativeDispatcher, index: number, asBytes: boolean, bounds: Bounds): NativeClient;
  forgetListener(dispatcher: NativeDispatcher, client: NativeClient): void;
  publish(dispatcher: NativeDispatcher, deliver: Deliver, channel: string, data: Data, flags: number): number;
  runNested(dispatcher: NativeDispatcher, deliver: Deliver): void;
  drain(dispatcher: NativeDispatcher, deliver: Deliver, report: (error: CodedError, again: boolean) => void): boolean;
  resolve(dispatcher: NativeDispatcher, channel: string): (number | string | undefined)[] | undefined;
  count(dispatcher: NativeDispatcher, published: number, matched: number): void;

  newMailbox(handle: NativeHandle, bounds: Bounds, loop: NativeLoop, id: number): NativeClient;
  closeClient(client: NativeClient): void;
  receive(client: NativeClient, asBytes: boolean, make: MakeMessage): AnyMessage | undefined;
  subscribe(client: NativeClient, kind: number, name: string): number;
  unsubscribe(client: NativeClient, kind: number, name: string): number;
  unsubscribeAll(client: NativeClient, kind: number): number;
  names(client: NativeClient, kind: number): string[];

  connect(url: string, options: ConnectOptions, loop: NativeLoop, id: number, hooksId: number): void;
  isLinked(handle: NativeHandle): boolean;
  flush(handle: NativeHandle, timeout: number, loop: NativeLoop, id: number): void;
  whenIdle(handle: NativeHandle, timeout: number, loop: NativeLoop, id: number): void;
  publishConfirmed(handle: NativeHandle, channel: string, data: Data, ms: number, loop: NativeLoop, id: number): void;
}
