// Ranks first the guide sections whose heading contains the query as a phrase. By default Sphinx
// ranks API entries above them, and gives a heading that has one word of the query the full score.

const MIN_HEADING_SCORE = 200; // Sphinx's own scores are at most 100.
// One heading can name several topics, as in "Sensitivity (recall) and precision (PPV)".
const TOPIC_SEPARATOR = /[(),:]| and /;
// A query can omit the abbreviation in "Out-of-distribution (OOD) detection".
const PARENTHESIZED_TEXT = /\(.*?\)/g;

function stemWords(text) {
  const stemmer = new Stemmer();
  return splitQuery(text.toLowerCase()).map((word) => stemmer.stemWord(word));
}

// Return the largest fraction of the words of `heading`, or of one of its topics, that `queryWords` matches.
function computeCoverage(heading, queryWords) {
  const phrases = [heading, heading.replace(PARENTHESIZED_TEXT, ""), ...heading.split(TOPIC_SEPARATOR)];
  const fractions = phrases.map(stemWords).map((words) => {
    const containsQuery = ` ${words.join(" ")} `.includes(` ${queryWords.join(" ")} `);
    return containsQuery ? queryWords.length / words.length : 0;
  });
  return Math.max(...fractions);
}

// Return the heading of page `docName` with the highest coverage of `queryWords`, or undefined if none matches.
function findBestHeading(docName, queryWords) {
  const pageIndex = Search._index.docnames.indexOf(docName);
  let bestHeading;
  for (const [text, locations] of Object.entries(Search._index.alltitles)) {
    const location = locations.find(([index]) => index === pageIndex);
    const coverage = location ? computeCoverage(text, queryWords) : 0;
    if (coverage > (bestHeading?.coverage ?? 0)) bestHeading = { text, anchor: location[1], coverage };
  }
  return bestHeading;
}

Scorer.score = (result) => {
  const [docName, pageTitle, , , defaultScore, , kind] = result;
  const queryWords = stemWords(new URLSearchParams(window.location.search).get("q") ?? "");
  if (kind !== SearchResultKind.text || docName.startsWith("_generated/")) return defaultScore;
  const heading = findBestHeading(docName, queryWords);
  if (!heading) return defaultScore;
  const isPageTitle = heading.anchor === null;
  if (!isPageTitle) result.splice(1, 2, `${pageTitle} > ${heading.text}`, `#${heading.anchor}`); // link to the section
  return MIN_HEADING_SCORE + Math.round(100 * heading.coverage) + Number(isPageTitle);
};
