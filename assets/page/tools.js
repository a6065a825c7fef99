// The value lists the servers and tools that this chat has switched off. `modules/tools.js` does the rest.
mull.follow("tools-off", (off) => (props.value = off));
mull.tell("tools-drawn", element);
