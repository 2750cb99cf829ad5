// node api.js PORT CPU_MS REDIS_PORT [--fallible]
//
// Each request uses CPU_MS, and then calls Redis unless its port is 0. `/convert` runs a helper instead.
// After `/deploy` each uses 2.4 times as much.
// A fallible server looks for two files in its folder once it is a second old. With `abort` it aborts,
// and with `grow` it takes 64 MiB more.
const fs = require('fs');
const http = require('http');
const net = require('net');
const { spawn } = require('child_process');

let [port, cpuMs, redisPort] = process.argv.slice(2, 5).map(Number);

const awaitingRedis = [];
const redis = redisPort && net.connect({ port: redisPort, host: '127.0.0.1', noDelay: true });
if (redis) {
  redis.on('data', (replies) => {
    for (const _ of replies.toString().matchAll(/\n/g)) awaitingRedis.shift()();
  });
}

function usedMs() {
  const { user, system } = process.cpuUsage();
  return (user + system) / 1000;
}

function render() {
  const until = usedMs() + cpuMs;
  while (usedMs() < until) JSON.stringify(Array.from({ length: 500 }, (_, n) => n * n));
}

const server = http.createServer((request, response) => {
  const reply = (status) => {
    if (!response.headersSent) response.writeHead(status, { 'Content-Length': 2 }).end('ok');
  };
  if (request.url === '/deploy') cpuMs *= 2.4;
  if (request.url === '/convert') {
    const helper = spawn('/bin/sleep', ['0.2'], { stdio: 'ignore' });
    helper.on('error', () => reply(500)).on('exit', () => reply(200));
    return;
  }
  render();
  if (!redis) return reply(200);
  awaitingRedis.push(() => reply(200));
  redis.write('INCR visits\r\n');
});
server.keepAliveTimeout = 0;
server.listen(port, '127.0.0.1');

if (process.argv.includes('--fallible')) {
  setInterval(() => {
    if (fs.existsSync('abort')) process.abort();
    if (fs.existsSync('grow')) globalThis.cache ??= Buffer.alloc(64 << 20, 1);
  }, 1000);
}
