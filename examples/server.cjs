// Counts each user's requests, in memory. It knows nothing of shards: `shardwright worker` stands in front of it.
const counts = new Map();
require("node:http").createServer((request, response) => {
  const user = request.headers["x-user"];
  counts.set(user, (counts.get(user) ?? 0) + 1);
  response.end(`${process.env.SHARDWRIGHT_GROUP} has seen ${user} ${counts.get(user)} times\n`);
}).listen(Number(process.argv[2]), "127.0.0.1");
