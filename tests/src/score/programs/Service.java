// java Service.java PORT REDIS_PORT
//
// An HTTP server with a pool of eight threads. The switch in `serve` has its paths.

import com.sun.net.httpserver.HttpExchange;
import com.sun.net.httpserver.HttpServer;
import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.net.InetSocketAddress;
import java.net.Socket;
import java.util.concurrent.Executors;

public class Service {
    /** It takes 32 bytes. */
    record Session(long user, long expiry, Session next) {}

    static final long SESSION_BYTES = 32;
    static final long LEFT_FREE_BYTES = 2 << 20;

    static final Object mutex = new Object();
    static final ThreadLocal<Redis> connection = new ThreadLocal<>();
    static int redisPort;
    static volatile boolean holdsTheMutexInTheCall;
    static volatile Session sessions;
    static volatile byte[] page;

    public static void main(String[] args) throws IOException {
        redisPort = Integer.parseInt(args[1]);
        var address = new InetSocketAddress("127.0.0.1", Integer.parseInt(args[0]));
        var server = HttpServer.create(address, 128);
        server.setExecutor(Executors.newFixedThreadPool(8));
        server.createContext("/", Service::serve);
        server.start();
    }

    static void serve(HttpExchange exchange) throws IOException {
        switch (exchange.getRequestURI().getPath()) {
            case "/render" -> {
                for (int part = 0; part < 60; part++) page = new byte[8 << 10];
            }
            case "/lookup" -> callRedis();
            case "/order" -> order();
            case "/report" -> sleep(50);
            case "/fill-the-heap" -> fillTheHeap();
            case "/widen-the-mutex" -> holdsTheMutexInTheCall = true;
            case "/start-reporting" -> new Thread(Service::keepReporting, "reporter").start();
            default -> throw new IOException("no such path");
        }
        exchange.sendResponseHeaders(200, -1);
        exchange.close();
    }

    static void order() {
        if (holdsTheMutexInTheCall) {
            synchronized (mutex) {
                sleep(5);
            }
        } else {
            sleep(5);
        }
    }

    /** Leaves so little that every collection is a full one, and frees next to nothing. */
    static void fillTheHeap() {
        System.gc();
        var runtime = Runtime.getRuntime();
        long free = runtime.maxMemory() - (runtime.totalMemory() - runtime.freeMemory());
        Session newest = null;
        for (long n = 0; n < (free - LEFT_FREE_BYTES) / SESSION_BYTES; n++) {
            newest = new Session(n, n, newest);
        }
        sessions = newest;
    }

    /** No request waits for this thread. */
    static void keepReporting() {
        try {
            while (true) {
                callRedis();
                sleep(5);
            }
        } catch (IOException error) {
            error.printStackTrace();
            System.exit(1);
        }
    }

    static void callRedis() throws IOException {
        if (connection.get() == null) connection.set(new Redis());
        connection.get().call("EVAL \"for i=1,100000 do end return 1\" 0\r\n");
    }

    static void sleep(long ms) {
        try {
            Thread.sleep(ms);
        } catch (InterruptedException error) {
            Thread.currentThread().interrupt();
        }
    }

    static class Redis {
        final Socket socket = new Socket("127.0.0.1", redisPort);
        final BufferedReader replies = new BufferedReader(new InputStreamReader(socket.getInputStream()));

        Redis() throws IOException {}

        void call(String command) throws IOException {
            socket.getOutputStream().write(command.getBytes());
            replies.readLine();
        }
    }
}
