// node front.js PORT KEY CERTIFICATE STEP [TARGET]
//
// An HTTPS server that takes one step for each request:
//   get URL       gets it, over connections that it keeps
//   get-unix PATH the same over a Unix socket
//   resolve NAME  looks it up with the C library
//   log           writes a line to its standard output
const dns = require('dns');
const fs = require('fs');
const http = require('http');
const https = require('https');

const [port, key, certificate, step, target] = process.argv.slice(2);
const agent = new http.Agent({ keepAlive: true });

function get(request, done) {
  request.on('response', (response) => response.resume().on('end', done)).on('error', done);
}

const steps = {
  get: (done) => get(http.get(target, { agent }), done),
  'get-unix': (done) => get(http.get({ agent, socketPath: target }), done),
  resolve: (done) => dns.lookup(target, { family: 4 }, done),
  log: (done) => {
    fs.writeSync(1, `${'served a request '.repeat(60)}\n`);
    done();
  },
};

const options = { key: fs.readFileSync(key), cert: fs.readFileSync(certificate), noDelay: true };
const server = https.createServer(options, (_, response) => {
  steps[step]((error) => response.writeHead(error ? 502 : 200, { 'Content-Length': 2 }).end('ok'));
});
server.keepAliveTimeout = 0;
server.listen(Number(port), '127.0.0.1');
