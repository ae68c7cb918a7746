// Prints how many messages each topic of an MCAP file has. Throws if a checksum is wrong.
import { readFileSync } from "node:fs";
import { McapStreamReader } from "@mcap/core";
import { decompress } from "fzstd";

const reader = new McapStreamReader({ validateCrcs: true, decompressHandlers: { zstd: (bytes) => decompress(bytes) } });
reader.append(readFileSync(process.argv[2]));
const topics = new Map();
const counts = {};
for (let record; (record = reader.nextRecord()); ) {
  if (record.type === "Channel") topics.set(record.id, record.topic);
  if (record.type === "Message") {
    const topic = topics.get(record.channelId);
    counts[topic] = (counts[topic] ?? 0) + 1;
  }
}
if (!reader.done()) throw new Error("the file has no footer");
console.log(JSON.stringify(counts));
