// java Blocking.java PORT
//
// An HTTP server whose eight workers each accept a connection, and serve it until it is closed.
import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.net.InetAddress;
import java.net.ServerSocket;

public class Blocking {
    static final String REPLY = "HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: 2\r\n\r\nok";

    public static void main(String[] args) throws IOException {
        var listener = new ServerSocket(Integer.parseInt(args[0]), 8, InetAddress.getLoopbackAddress());
        for (int n = 0; n < 8; n++) new Thread(() -> work(listener), "worker-" + n).start();
    }

    static void work(ServerSocket listener) {
        while (true) {
            try (var socket = listener.accept()) {
                var lines = new BufferedReader(new InputStreamReader(socket.getInputStream()));
                for (String line = lines.readLine(); line != null; line = lines.readLine()) {
                    if (line.isEmpty()) {
                        socket.getOutputStream().write(REPLY.getBytes());
                        break;
                    }
                }
            } catch (IOException gaveUp) {
                // The caller has timed out.
            }
        }
    }
}
