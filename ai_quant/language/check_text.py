"""The text on which a language model is checked if the user gives none. A language model wrote it for this purpose."""

PASSAGES = (
    "The first lighthouse on the island was built of timber in 1791, and a storm took it within ten years. Its "
    "successor was made of granite blocks, which were cut on the mainland and shipped across whenever the sea allowed. "
    "Three keepers lived there with their families, and grew potatoes behind a high wall that kept off the salt wind. "
    "The lamp burned whale oil at first, then paraffin, and was converted to electricity shortly after the war. Since "
    "1987 the light has been automatic, and the cottages are now rented to visitors who come to watch the seabirds "
    "that nest on the northern cliffs in early summer.",
    "When a program asks the operating system for memory, it does not get physical pages at once. The kernel only "
    "records that a range of addresses is valid. The first time the program touches an address in that range, the "
    "processor raises a page fault, and the kernel finds a free page, fills it with zeros and updates the page table. "
    "This is why a process can reserve far more memory than the machine has, and why the first pass over a large array "
    "is often slower than the second. If memory runs short, pages that have not been used for a while are written to "
    "disk, and are read back when they are needed again.",
    "Tom had missed the last bus, so he walked. The road followed the river for a mile and then climbed through the "
    "woods, where it was so dark that he had to feel for the edge of the tarmac with his feet. At the top he saw that "
    'the kitchen light was still on. His sister opened the door before he could knock. "You could have called," she '
    'said. "My phone died," he answered, and held it up as if that proved something. She looked at him for a long '
    "moment, then stepped aside and told him that there was some soup left on the stove, and that he should be quiet "
    "because the children were finally asleep.",
    "To work out how much paint you need, measure the length of each wall and multiply it by the height of the room. "
    "A room of 4 by 5 metres with a ceiling of 2.5 metres has 45 square metres of wall. Subtract about 2 square metres "
    "for each door and window. One litre usually covers 10 square metres, and most colours need two coats, so 8 litres "
    "should be enough. Before you start, wash the walls, fill any cracks, and cover the floor. Paint the edges with a "
    "brush first, then use a roller for the rest, and let each coat dry for at least four hours before you apply the "
    "next one.",
)


def halves() -> list[tuple[str, str]]:
    """Return each passage in two parts, cut before a space."""
    cuts = ((passage, passage.index(" ", len(passage) // 2)) for passage in PASSAGES)
    return [(passage[:cut], passage[cut:]) for passage, cut in cuts]
