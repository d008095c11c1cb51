/* append FROM TO: adds the first line of one file to the end of another. */
#include <stdio.h>

int main(int argc, char **argv) {
    char line[256];
    FILE *from = fopen(argv[1], "r"), *to = fopen(argv[2], "a");
    return !from || !to || !fgets(line, sizeof line, from) || fputs(line, to) < 0 || fclose(to);
}
