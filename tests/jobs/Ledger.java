import java.util.ArrayList;
import java.util.List;
import java.util.Random;
import java.util.TreeMap;
import java.util.concurrent.Callable;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.Future;

/** Pooled threads churn long-lived maps, which keeps the compiler and the collector busy. */
public class Ledger implements Callable<Integer> {
    private final TreeMap<Integer, String> entries = new TreeMap<>();
    private final Random chance;

    Ledger(int seed) {
        chance = new Random(seed);
    }

    @Override
    public Integer call() {
        for (int i = 0; i < 40_000; i++) {
            entries.merge(chance.nextInt(30_000), "#" + i, (old, add) -> Integer.toHexString((old + add).hashCode()));
        }
        return entries.hashCode();
    }

    public static void main(String[] arguments) throws Exception {
        ExecutorService pool = Executors.newFixedThreadPool(3);
        List<Ledger> ledgers = List.of(new Ledger(1), new Ledger(2), new Ledger(3));
        for (int round = 0; round < 25; round++) {
            List<Integer> sums = new ArrayList<>();
            for (Future<Integer> sum : pool.invokeAll(ledgers)) {
                sums.add(sum.get());
            }
            System.out.println(round + " " + sums);
        }
        System.in.read();
        pool.shutdown();
    }
}
