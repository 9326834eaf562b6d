import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse;

/** Posts each body to the URL with one client, at its defaults, and prints each answer's lines. */
public class JavaClient {
    public static void main(String[] arguments) throws Exception {
        HttpClient client = HttpClient.newHttpClient();
        for (int index = 1; index < arguments.length; index++) {
            HttpRequest request = HttpRequest.newBuilder(URI.create(arguments[0]))
                    .POST(HttpRequest.BodyPublishers.ofString(arguments[index]))
                    .build();
            client.send(request, HttpResponse.BodyHandlers.ofLines()).body().forEach(System.out::println);
        }
    }
}
