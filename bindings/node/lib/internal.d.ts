// The functions of the native half, in ../src. None of this is public.

import type { Bounds, ConnectOptions, Data, ListenOptions, Message, Name, Queued, ServerTotals, Totals } from './index';

declare const brand: unique symbol;
type External<Of> = { [brand]: Of };
export type NativePort = External<'port'>;
export type NativeHandle = External<'handle'>;
export type NativeStation = External<'station'>;
export type NativeClient = External<'client'>;
export type NativeServer = External<'server'>;

export type Payload = string | Buffer;
export type AnyMessage = Message<Payload>;
export type CodedError = Error & { code: string };
export type Receive = (error: CodedError | undefined, value: any) => void;
export type Deliver = (slot: number, channel?: string, data?: Payload, pattern?: string) => void;
export type MakeMessage = (channel: string, data: Payload, pattern?: string) => AnyMessage;

export interface Addon {
  newPort(dispatch: (token: number, error: CodedError | undefined, value: unknown) => void): NativePort;
  hold(port: NativePort, more: boolean): void;
  post(port: NativePort, token: number): void;
  canonicalName(name: Name): string;

  newBroker(): NativeHandle;
  sharedBroker(name: string): NativeHandle;
  attachBroker(external: object): NativeHandle | undefined;
  exportBroker(handle: NativeHandle): object;
  releaseBroker(handle: NativeHandle): void;
  brokerId(handle: NativeHandle): string;
  channels(handle: NativeHandle, pattern?: string): string[];
  numsub(handle: NativeHandle, channel: string): number;
  numpat(handle: NativeHandle): number;
  totals(handle: NativeHandle): Totals;

  newStation(handle: NativeHandle, port: NativePort, token: number): NativeStation;
  releaseStation(station: NativeStation): void;
  newListener(station: NativeStation, slot: number, asBytes: boolean, bounds: Bounds): NativeClient;
  releaseListener(station: NativeStation, client: NativeClient): void;
  publish(station: NativeStation, deliver: Deliver, channel: string, data: Data, flags: number): number;
  runNested(station: NativeStation, deliver: Deliver): void;
  drain(station: NativeStation, deliver: Deliver, report: (error: CodedError, again: boolean) => void): boolean;
  resolve(station: NativeStation, channel: string): (number | string | undefined)[] | undefined;
  count(station: NativeStation, published: number, matched: number): void;

  newMailbox(handle: NativeHandle, bounds: Bounds, port: NativePort, token: number): NativeClient;
  closeMailbox(client: NativeClient): void;
  receive(client: NativeClient, asBytes: boolean, make: MakeMessage): AnyMessage | undefined;
  subscribe(client: NativeClient, kind: number, name: string): number;
  unsubscribe(client: NativeClient, kind: number, name: string): number;
  unsubscribeAll(client: NativeClient, kind: number): number;
  names(client: NativeClient, kind: number): string[];
  dropped(client: NativeClient): number;
  queued(client: NativeClient): Queued;

  connect(url: string, options: ConnectOptions, port: NativePort, token: number, hooksToken: number): void;
  isLinked(handle: NativeHandle): boolean;
  flush(handle: NativeHandle, timeout: number, port: NativePort, token: number): void;
  whenIdle(handle: NativeHandle, timeout: number, port: NativePort, token: number): void;
  publishConfirmed(
    handle: NativeHandle,
    channel: string,
    data: Data,
    ms: number,
    port: NativePort,
    token: number,
  ): void;

  listen(handle: NativeHandle, address: string, options: ListenOptions): NativeServer;
  serverPort(server: NativeServer): number | undefined;
  serverTotals(server: NativeServer): ServerTotals;
  closeServer(server: NativeServer): void;
}
