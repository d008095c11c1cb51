import java.util.HashMap;
import java.util.Random;

/** Three million accounts in a hash map, changed at random for ever. */
public class Accounts {
    public static void main(String[] words) {
        var balances = new HashMap<String, Long>();
        for (var random = new Random(1); ; )
            balances.merge("account " + random.nextInt(3_000_000), (long) random.nextInt(1000), Long::sum);
    }
}
