// Why the last message was not sent.
watch("value", () => (element.querySelector("p").textContent = props.value));
