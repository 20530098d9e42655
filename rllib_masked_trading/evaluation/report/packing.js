// Undoes packing.py, and starts the chart library.
async function inflate(text) {
  const letters = atob(text), bytes = new Uint8Array(letters.length);
  for (let i = 0; i < bytes.length; i++) bytes[i] = letters.charCodeAt(i);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip")));
}

async function unpack({ packed, data }) {
  const Kind = { f8: Float64Array, f4: Float32Array, i4: Int32Array, u1: Uint8Array }[packed];
  const changes = new Uint8Array(await (await inflate(data)).arrayBuffer());
  const size = Kind.BYTES_PER_ELEMENT, bytes = new Uint8Array(changes.length);
  for (let place = 0, next = 0, byte = 0; place < size; place++) {
    for (let i = place; i < bytes.length; i += size) bytes[i] = byte = (byte + changes[next++]) & 255;
  }
  return new Kind(bytes.buffer);
}

// The JSON inside `box`, with its arrays.
async function dataOf(box) {
  const script = box.querySelector("script"), waiting = [];
  script.remove();
  const found = JSON.parse(script.textContent, function (key, value) {
    if (value?.packed) waiting.push(unpack(value).then((array) => (this[key] = array)));
    return value;
  });
  await Promise.all(waiting);
  return found;
}

const library = await (await inflate(document.getElementById("plotly").textContent)).text();
document.head.append(Object.assign(document.createElement("script"), { textContent: library }));
