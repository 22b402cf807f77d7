// What is being written in a room. It outlasts the box it is typed in.

export class Draft {
  text = "";
  /** Called when the text changes other than by typing. */
  changed = () => {};
  #sent = Promise.resolve();

  /**
   * Hands the text over after those before it, so that they keep their order, and takes it back if that fails.
   * @param {(text: string) => Promise<unknown>} post
   */
  send(post) {
    const text = this.text;
    this.#set("");
    const outcome = this.#sent.then(() => post(text));
    this.#sent = outcome.then(
      () => {},
      () => this.#set(this.text ? `${this.text}\n${text}` : text),
    );
    return outcome;
  }

  /** @param {string} text */
  #set(text) {
    this.text = text;
    this.changed();
  }
}
