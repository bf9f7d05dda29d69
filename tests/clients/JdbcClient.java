import java.net.URI;
import java.sql.*;
import java.util.*;

/** Usage: JdbcClient work|refusals|edit URL. Prints a JSON array. */
public class JdbcClient {
    public static void main(String[] args) throws SQLException {
        URI url = URI.create(args[1]);
        String[] login = url.getUserInfo().split(":");
        String address = "jdbc:" + args[1].replace(url.getRawUserInfo() + "@", "");
        try (Connection connection = DriverManager.getConnection(address, login[0], login[1])) {
            connection.setTransactionIsolation(Connection.TRANSACTION_REPEATABLE_READ);
            connection.setAutoCommit(false);
            if (args[0].equals("edit")) System.out.println(edit(connection));
            else System.out.println(args[0].equals("work") ? work(connection) : refusals(connection));
        }
    }

    static List<Object> work(Connection connection) throws SQLException {
        DatabaseMetaData schema = connection.getMetaData();
        int columns = count(schema.getColumns(null, "public", "orders", "%"));
        int foreignKeys = count(schema.getImportedKeys(null, "public", "orders"));
        int indexes = count(schema.getIndexInfo(null, "public", "orders", false, true));

        PreparedStatement insert =
                connection.prepareStatement("INSERT INTO scratch VALUES (?, ?)", Statement.RETURN_GENERATED_KEYS);
        for (int n = 0; n < 20; n++) {
            insert.setInt(1, n);
            insert.setString(2, "row " + n);
            insert.addBatch();
        }
        insert.executeBatch();
        int generated = count(insert.getGeneratedKeys());
        Savepoint savepoint = connection.setSavepoint();
        int undone = connection.createStatement().executeUpdate("DELETE FROM scratch WHERE id < 5");
        connection.rollback(savepoint);
        connection.commit();

        // From the fifth run on, the driver names the statement and asks for binary results.
        connection.setReadOnly(true);
        PreparedStatement paged = connection.prepareStatement("SELECT * FROM tickets WHERE id <= ?");
        paged.setFetchSize(7);
        paged.setInt(1, 30);
        int fetched = 0;
        for (int run = 0; run < 8; run++) fetched += count(paged.executeQuery());
        connection.commit();
        return List.of(columns, foreignKeys, indexes, generated, undone, fetched);
    }

    /** The driver finds the table and its key from the result's columns. */
    static List<Object> edit(Connection connection) throws SQLException {
        ResultSet rows = connection
                .createStatement(ResultSet.TYPE_SCROLL_INSENSITIVE, ResultSet.CONCUR_UPDATABLE)
                .executeQuery("SELECT * FROM orders WHERE lower(status::text) <> '' ORDER BY id");
        rows.next();
        rows.updateString("note", "edited");
        rows.updateRow();
        connection.commit();
        return List.of(rows.getInt("id"), '"' + rows.getMetaData().getTableName(1) + '"');
    }

    static List<Object> refusals(Connection connection) throws SQLException {
        List<Object> seen = new ArrayList<>();
        for (String sql : List.of("SELECT token FROM secrets", "DELETE FROM tickets")) {
            try {
                connection.createStatement().execute(sql);
            } catch (SQLException refusal) {
                seen.add('"' + refusal.getSQLState() + '"');
                connection.rollback();
            }
        }
        seen.add(count(connection.createStatement().executeQuery("SELECT id FROM tickets")));
        return seen;
    }

    static int count(ResultSet rows) throws SQLException {
        int count = 0;
        while (rows.next()) count++;
        return count;
    }
}
