// node quiet.js serve PORT
// node quiet.js KIND PORT
//
// Connections that look like waits and are none. The server takes HTTP/1 on PORT, HTTP/2 on the next,
// and plain lines on the one after. Each KIND is a client that keeps eight connections.
const http = require('http');
const http2 = require('http2');
const net = require('net');

const [role, port] = [process.argv[2], Number(process.argv[3])];
const host = '127.0.0.1';
const WEBSOCKET_PING = Buffer.from([0x89, 0]);
const WEBSOCKET_PONG = Buffer.from([0x8a, 0x80, 0, 0, 0, 0]);

function serve() {
  const chunk = Buffer.alloc(1 << 20);
  const server = http.createServer((request, response) => {
    const reply = () => response.writeHead(200, { 'Content-Length': 2 }).end('ok');
    const sendMore = () => response.write(chunk, sendMore);
    if (request.url === '/fetch') setTimeout(reply, 500);
    else if (request.url === '/events') setInterval(() => response.write('data: tick\n\n'), 700);
    else if (request.url === '/download') sendMore();
    else reply();
  });
  server.on('upgrade', (_, socket) => {
    socket.write('HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n');
    setInterval(() => socket.resume().write(WEBSOCKET_PING), 3000);
  });
  server.keepAliveTimeout = 0;
  http2.createServer((_, response) => response.end('ok')).listen(port + 1, host);
  net.createServer((socket) => socket.resume()).listen(port + 2, host);
  server.listen(port, host);
}

const agent = new http.Agent({ keepAlive: true, keepAliveMsecs: 1000 });
const get = (path, then) => http.get({ agent, host, port, path }, then);

const clients = {
  // As a Kafka consumer does when there is nothing new.
  fetch: () => get('/fetch', (response) => response.resume().on('end', clients.fetch)),
  events: () => get('/events', (response) => response.resume()),
  download: () => get('/download', (response) => setInterval(() => response.read(), 10)),
  keepalive: () => get('/', (response) => response.resume()),
  http2: () => {
    const session = http2.connect(`http://${host}:${port + 1}`);
    session.request({ ':path': '/' }).resume().on('end', () => session.setLocalWindowSize(1 << 20));
  },
  websocket: () => {
    const headers = { Connection: 'Upgrade', Upgrade: 'websocket' };
    http.get({ host, port, headers }).on('upgrade', (_, socket) => {
      socket.on('data', () => socket.write(WEBSOCKET_PONG));
    });
  },
  log: () => {
    const socket = net.connect(port + 2, host);
    setInterval(() => socket.write('a line of the log\n'), 200);
  },
  // The port is that of Redis.
  blpop: () => net.connect(port, host).resume().write('BLPOP jobs 0\r\n'),
};

if (role === 'serve') serve();
else for (let n = 0; n < 8; n++) clients[role]();
setInterval(() => {}, 1 << 30);
