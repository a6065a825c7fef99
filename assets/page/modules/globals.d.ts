// biome-ignore-all lint/suspicious/noExplicitAny: these carry JSON from the server

/** What `common.js` shares with the other scripts. */
declare const mull: {
  /** Sends a message to the other scripts. */
  tell(name: string, detail?: unknown): void;
  hear(name: string, handler: (detail: any) => unknown): void;
  /** Hears the messages that say how something stands, beginning with the last one that was sent. */
  follow(name: string, handler: (detail: any) => unknown): void;
  call(path: string, body?: object): Promise<any>;
  /** The browser's own, for `connection.js` alone. */
  plainFetch: typeof fetch;
  bytes(size: number): string;
  /** Listens on the whole document, before any element does. */
  listen<K extends keyof DocumentEventMap>(name: K, handler: (event: DocumentEventMap[K]) => unknown): void;
  make<K extends keyof HTMLElementTagNameMap>(
    tag: K,
    properties?: Partial<HTMLElementTagNameMap[K]>,
    ...children: (Node | string)[]
  ): HTMLElementTagNameMap[K];
  showTab(name: string): void;

  // The modules add these.
  nextDraft(): object;
  attach(files: Iterable<File>): void;
  morph(element: Element, html: string): void;
  clockTime(seconds: number): string;
  newGrid(place: HTMLElement): object;
  gradio: object;
};
